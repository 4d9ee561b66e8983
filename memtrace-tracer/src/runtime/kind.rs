//! What the tracer asks of every runtime that it knows.

use memtrace_binary::Binary;
use memtrace_common::address::{Address, Bias};
use memtrace_common::frame::Frame;
use memtrace_common::walk::RuntimeWalker;
use memtrace_profile::record::{CodeKind, Function};

use crate::target::TargetMemory;

/// How one kind of runtime is found in a process.
pub(super) struct Detector {
    /// The runtime is read through the exported variables whose names begin like this.
    pub(super) variable_prefix: &'static str,
    /// Returns the runtime that a binary holds, if it holds one of this kind.
    pub(super) detect: fn(&Binary, Bias) -> Option<Box<dyn Runtime>>,
}

pub(super) trait Runtime: Send {
    /// Says what the runtime is and how its frames are got, or what would help.
    fn describe(&self) -> String;

    fn kind(&self) -> CodeKind;

    /// Looks at the process again, since the runtime may still be starting.
    fn refresh(&mut self, memory: &TargetMemory);

    /// What a walk needs to step through the runtime's frames, once that is known.
    fn walker(&self) -> Option<RuntimeWalker>;

    /// Whether the address lies in the heap that the runtime collects itself.
    fn manages(&self, address: Address) -> bool;

    /// Whether the frame is one that the runtime's walker makes.
    fn owns(&self, frame: Frame) -> bool;

    /// The functions at such a frame, innermost first. `None` if the walk had gone astray.
    fn functions(&self, frame: Frame, memory: &TargetMemory) -> Option<Vec<Function>>;

    /// Turns a name from the perf map into the name that the runtime's own frames would have.
    fn plain_name(&self, name: &str) -> String;
}
