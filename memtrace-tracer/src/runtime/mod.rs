//! Code that no file backs: how to walk it, and what to call it.
//!
//! A runtime that memtrace knows is a module that implements [`Runtime`]. Any other JIT's code is
//! crossed by frame pointer, and named from its perf map.

mod hotspot;
mod memory;
mod numbering;
mod perf_map;

use std::collections::HashMap;
use std::io;

use memtrace_common::unwind::hotspot::Walker;
use memtrace_common::unwind::{Frame, ModuleId, Outcome};
use memtrace_profile::record::{CodeKind, Function, Location};
use memtrace_profile::units;

pub(crate) use self::memory::TargetMemory;
use self::numbering::Numbering;
use self::perf_map::PerfMap;
use crate::inspect::Module;
use crate::kernel::RawStack;
use crate::process::{Process, Root};

/// How many addresses of one process may wait for its perf map to name them.
const MAX_UNNAMED: usize = 50_000;

trait Runtime {
    /// What it is and how its frames are got, or what would help.
    fn describe(&self) -> String;

    fn kind(&self) -> CodeKind;

    /// Looks at the process again. It may still be starting.
    fn refresh(&mut self, memory: &TargetMemory);

    /// What the kernel needs to walk its frames, once that is known.
    fn walker(&self) -> Option<&Walker>;

    /// Whether the address lies in the heap that it collects itself.
    fn manages(&self, address: u64) -> bool;

    /// The functions at a frame of its walker, innermost first. `None` if the walk had gone astray.
    fn functions(&self, frame: Frame, memory: &TargetMemory) -> Option<Vec<Function>>;

    /// Its perf map's name for a function, as its own frames would have it.
    fn plain_name(&self, name: &str) -> String;
}

/// Whether a runtime needs the address of this exported variable.
pub(crate) fn reads_variable(name: &str) -> bool {
    name.starts_with(hotspot::VARIABLE_PREFIX)
}

/// All the JIT code of one process.
#[derive(Default)]
pub(crate) struct Jit {
    runtime: Option<(Box<dyn Runtime>, TargetMemory)>,
    perf_map: PerfMap,
    numbering: Numbering,
    /// What the runtime said of each frame. It is forgotten each tick, since classes get unloaded.
    recent: HashMap<Frame, Option<Vec<Frame>>>,
    /// The frame that stands for each address that the perf map does not name yet.
    unnamed: HashMap<u64, Frame>,
}

impl Jit {
    /// Takes note of a module that lies `bias` from where its file says, in case it is a runtime.
    pub(crate) fn meet(&mut self, module: &Module, bias: u64, process: &Process) -> io::Result<()> {
        if self.runtime.is_none()
            && let Some(runtime) = hotspot::HotSpot::recognize(module, bias)
        {
            self.runtime = Some((Box::new(runtime), TargetMemory::open(process)?));
        }
        Ok(())
    }

    /// Call this before each batch of events.
    pub(crate) fn refresh(&mut self) {
        if let Some((runtime, memory)) = &mut self.runtime {
            memory.forget();
            runtime.refresh(memory);
        }
    }

    pub(crate) fn walker(&self) -> Option<(&Walker, &TargetMemory)> {
        let (runtime, memory) = self.runtime.as_ref()?;
        Some((runtime.walker()?, memory))
    }

    pub(crate) fn manages(&self, address: u64) -> bool {
        self.runtime.as_ref().is_some_and(|(runtime, _)| runtime.manages(address))
    }

    pub(crate) fn describe(&self) -> Option<String> {
        let own = self.runtime.as_ref().map(|(runtime, _)| runtime.describe());
        let is_walked = self.walker().is_some();
        let from_map = self.perf_map.path().filter(|_| !is_walked).map(|path| {
            format!("JIT frames are crossed by frame pointer, and named from {}", path.display())
        });
        own.into_iter().chain(from_map).reduce(|own, from_map| format!("{own}. {from_map}"))
    }

    /// Names the runtime's frames. That cannot wait: its structures do not outlast their classes.
    pub(crate) fn name_runtime_frames(&mut self, stack: &mut RawStack) {
        let Some((runtime, memory)) = &self.runtime else { return };
        for frame in std::mem::take(&mut stack.frames) {
            if !(ModuleId::FIRST_RESERVED..=ModuleId::RUNTIME).contains(&frame.module()) {
                stack.frames.push(frame);
                continue;
            }
            let named = self.recent.entry(frame).or_insert_with(|| {
                let functions = runtime.functions(frame, memory)?.into_iter();
                functions.map(|function| self.numbering.named(function, runtime.kind())).collect()
            });
            match named {
                Some(frames) => stack.frames.extend_from_slice(frames),
                None => return stack.outcome = Outcome::NoRule,
            }
        }
    }

    /// Names the other JIT frames of a tick's new stacks, and returns what is wrong with the perf map.
    pub(crate) fn name_from_perf_map<'a>(
        &mut self,
        stacks: impl Iterator<Item = &'a mut RawStack>,
        process: &Process,
        root: &Root,
    ) -> Option<String> {
        self.recent = HashMap::new();
        let frames = stacks.flat_map(|stack| &mut stack.frames);
        let frames: Vec<_> = frames.filter(|frame| frame.module() == ModuleId::NONE).collect();
        if frames.is_empty() && self.unnamed.is_empty() {
            return None;
        }
        let has_changed = self.perf_map.refresh(process, root);
        let runtime = self.runtime.as_ref().map(|(runtime, _)| runtime);
        let kind = runtime.map_or(CodeKind::Jit, |runtime| runtime.kind());
        let function = |address| {
            let name = self.perf_map.name(address)?;
            let name = runtime.map_or_else(|| name.to_owned(), |runtime| runtime.plain_name(name));
            Some(Function { name, ..Function::default() })
        };
        if has_changed == Ok(true) {
            self.unnamed.retain(|&address, frame| {
                function(address).map(|named| self.numbering.rename(*frame, named, kind)).is_none()
            });
        }
        for frame in frames {
            let address = frame.address();
            let numbered = match (function(address), self.unnamed.get(&address)) {
                (Some(function), _) => self.numbering.named(function, kind),
                (None, Some(&known)) => Some(known),
                (None, None) if self.unnamed.len() >= MAX_UNNAMED => None,
                (None, None) => {
                    Some(*self.unnamed.entry(address).or_insert(self.numbering.unnamed(address)))
                }
            };
            *frame = numbered.unwrap_or(*frame);
        }
        has_changed.err().or_else(|| {
            let most = units::bytes(perf_map::MAX_READ_BYTES);
            self.perf_map
                .has_skipped
                .then(|| format!("its perf map is so long that only its last {most} were read"))
        })
    }

    /// The frames that have been named, or named anew, since the last call.
    pub(crate) fn take_names(&mut self) -> Vec<(Frame, Location)> {
        std::mem::take(&mut self.numbering.new)
    }
}

#[cfg(feature = "fuzz")]
pub(crate) fn fuzz_perf_map(file: &std::fs::File, name: &str) {
    let _ = file.metadata().and_then(|metadata| PerfMap::default().read(file, &metadata));
    hotspot::names::from_perf_map(name);
}

#[cfg(feature = "fuzz")]
pub(crate) fn fuzz_jvm(memory: std::fs::File) {
    hotspot::fuzz::run(&TargetMemory::of(memory));
}
