//! What the tracer asks of every runtime that it knows.

use std::ops::Range;

use memtrace_binary::Binary;
use memtrace_common::address::{Address, Bias};
use memtrace_common::walk::RuntimeWalker;
use memtrace_profile::record::{CodeKind, Function};

use super::numbering::Numbering;
use crate::model::{Notice, RawStack};
use crate::target::TargetMemory;

/// How one kind of runtime is found in a process.
pub(super) struct Detector {
    /// The runtime is found or read through the exported variables whose names begin like this.
    pub(super) variable_prefix: Option<&'static str>,
    /// The language of the frames that are read from the process's memory, if any are.
    pub(super) frames_in_memory: Option<&'static str>,
    /// Returns the runtime that a binary holds, if it holds one of this kind.
    pub(super) detect: fn(&Binary, Bias) -> Option<Box<dyn Runtime>>,
}

/// A runtime implements only what it has.
pub(super) trait Runtime: Send {
    /// Says what the runtime is and how its frames are got, or what would help.
    fn describe(&self) -> String;

    /// Whether the runtime's functions have no names without a perf map, even where no stack has JIT code.
    fn needs_perf_map(&self) -> bool {
        false
    }

    /// Says why frames are missing. `lacks_perf_map` tells that one was looked for and not found.
    fn notice(&self, _lacks_perf_map: bool) -> Option<Notice> {
        None
    }

    /// Looks at the process again, since the runtime may still be starting.
    fn refresh(&mut self, _memory: &TargetMemory) {}

    /// A tick has ended.
    fn on_turn(&mut self) {}

    /// What a walk needs to step through the runtime's frames, once that is known.
    fn walker(&self) -> Option<RuntimeWalker> {
        None
    }

    /// The addresses of the heap that the runtime collects itself.
    fn heap(&self) -> Option<Range<Address>> {
        None
    }

    /// Puts named frames in place of those that the runtime's walker has made.
    fn name_frames(
        &mut self,
        _stack: &mut RawStack,
        _memory: &TargetMemory,
        _names: &mut Numbering,
    ) {
    }

    /// The function that a name in the perf map stands for, if this runtime writes such a map.
    fn perf_map_function(&self, _name: &str) -> Option<(Function, CodeKind)> {
        None
    }
}
