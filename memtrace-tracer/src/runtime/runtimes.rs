//! The runtimes in one process, and the JIT code that its perf map lists.

use std::collections::{BTreeMap, HashMap};
use std::io;

use memtrace_binary::Binary;
use memtrace_common::address::{Address, Bias};
use memtrace_common::frame::{Frame, ModuleId};
use memtrace_common::memory::Outcome;
use memtrace_common::walk::RuntimeWalker;
use memtrace_profile::record::{CodeKind, Function, Location};

use super::kind::Runtime;
use super::numbering::Numbering;
use super::perf_map::PerfMap;
use super::registry::DETECTORS;
use crate::model::{Notice, RawStack};
use crate::target::{Process, Root, TargetMemory};

/// How many addresses of one process may wait for its perf map to name them.
const MAX_UNNAMED: usize = 50_000;

#[derive(Default)]
pub(crate) struct Runtimes {
    /// A process has at most one runtime of each kind. The key is the kind's row in the registry.
    found: BTreeMap<usize, Box<dyn Runtime>>,
    /// The process's memory is opened when the first runtime is found that is read from it.
    memory: Option<TargetMemory>,
    perf_map: PerfMap,
    /// The perf map has been looked for, and not found.
    lacks_perf_map: bool,
    numbering: Numbering,
    /// The frame that stands for each address that the perf map does not name yet.
    unnamed: HashMap<Address, Frame>,
}

impl Runtimes {
    /// Takes note of any runtime in a binary that the process has just mapped.
    pub(crate) fn detect(
        &mut self,
        binary: &Binary,
        bias: Bias,
        process: &Process,
    ) -> Result<(), Notice> {
        for (row, detector) in DETECTORS.iter().enumerate() {
            if !self.found.contains_key(&row)
                && let Some(runtime) = (detector.detect)(binary, bias)
            {
                if let Some(language) = detector.frames_in_memory.filter(|_| self.memory.is_none())
                {
                    let unread = |error: io::Error| Notice::NoRuntimeFrames {
                        language,
                        cause: error.to_string(),
                    };
                    self.memory = Some(TargetMemory::open(process).map_err(unread)?);
                }
                self.found.insert(row, runtime);
            }
        }
        Ok(())
    }

    /// Looks at the process again. Call this before each batch of events.
    pub(crate) fn refresh(&mut self) {
        if let Some(memory) = &self.memory {
            memory.forget();
            self.found.values_mut().for_each(|runtime| runtime.refresh(memory));
        }
    }

    pub(crate) fn walkers(&self) -> Vec<RuntimeWalker> {
        self.found.values().filter_map(|runtime| runtime.walker()).collect()
    }

    pub(crate) fn memory(&self) -> Option<&TargetMemory> {
        self.memory.as_ref()
    }

    /// Whether any runtime has a heap that it collects itself.
    pub(crate) fn has_managed_heap(&self) -> bool {
        self.found.values().any(|runtime| runtime.heap().is_some())
    }

    /// Whether the address lies in such a heap.
    pub(crate) fn manages(&self, address: Address) -> bool {
        self.found.values().filter_map(|runtime| runtime.heap()).any(|heap| heap.contains(&address))
    }

    /// What reports must say of the runtimes, as things stand now.
    pub(crate) fn notices(&self) -> Vec<Notice> {
        self.found.values().filter_map(|runtime| runtime.notice(self.lacks_perf_map)).collect()
    }

    /// A stack of one frame, which stands for memory that has no stack to blame.
    pub(crate) fn labelled_stack(&mut self, name: &'static str) -> RawStack {
        RawStack::new(vec![self.numbering.label(name)], Outcome::Complete)
    }

    pub(crate) fn describe(&self) -> Option<String> {
        let from_map = self
            .perf_map
            .path()
            .filter(|_| self.walkers().iter().all(|it| it.code().is_none()))
            .map(|path| {
                format!(
                    "JIT frames are crossed by frame pointer, and named from {}",
                    path.display()
                )
            });
        let sentences = self.found.values().map(|runtime| runtime.describe()).chain(from_map);
        sentences.reduce(|earlier, next| format!("{earlier}. {next}"))
    }

    /// Names the runtimes' own frames. That cannot wait, because the structures that the frames point
    /// to may soon be freed.
    pub(crate) fn name_own_frames(&mut self, stack: &mut RawStack) {
        let Some(memory) = &self.memory else { return };
        for runtime in self.found.values_mut() {
            runtime.name_frames(stack, memory, &mut self.numbering);
        }
    }

    /// Names the other JIT frames of a tick's new stacks, and returns what is wrong with the perf map.
    pub(crate) fn name_from_perf_map<'a>(
        &mut self,
        stacks: impl Iterator<Item = &'a mut RawStack>,
        process: &Process,
        root: &Root,
    ) -> Option<Notice> {
        self.found.values_mut().for_each(|runtime| runtime.on_turn());
        let frames = stacks.flat_map(|stack| &mut stack.frames);
        let frames: Vec<_> = frames.filter(|frame| frame.module() == ModuleId::NONE).collect();
        let is_awaited = self.perf_map.path().is_none()
            && self.found.values().any(|runtime| runtime.needs_perf_map());
        if frames.is_empty() && self.unnamed.is_empty() && !is_awaited {
            return None;
        }
        let has_changed = self.perf_map.refresh(process, root);
        self.lacks_perf_map = self.perf_map.path().is_none();
        // A process has one perf map, and nothing in it says which runtime wrote a line.
        let function = |address| {
            let name = self.perf_map.name(address)?;
            let known = self.found.values().find_map(|runtime| runtime.perf_map_function(name));
            known.or_else(|| {
                Some((Function { name: name.to_owned(), ..Function::default() }, CodeKind::Jit))
            })
        };
        if has_changed == Ok(true) {
            self.unnamed.retain(|&address, frame| {
                function(address)
                    .map(|(named, kind)| self.numbering.rename(*frame, named, kind))
                    .is_none()
            });
        }
        for frame in frames {
            let address = Address(frame.address());
            let numbered = match (function(address), self.unnamed.get(&address)) {
                (Some((function, kind)), _) => self.numbering.named(function, kind),
                (None, Some(&known)) => Some(known),
                (None, None) if self.unnamed.len() >= MAX_UNNAMED => None,
                (None, None) => {
                    Some(*self.unnamed.entry(address).or_insert(self.numbering.unnamed(address)))
                }
            };
            *frame = numbered.unwrap_or(*frame);
        }
        has_changed.err().or_else(|| self.perf_map.skipped())
    }

    /// The frames that have been named, or named anew, since the last call.
    pub(crate) fn take_names(&mut self) -> Vec<(Frame, Location)> {
        self.numbering.take_new()
    }
}
