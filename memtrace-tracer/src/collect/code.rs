//! Which module lies where in a process, kept in step with the kernel's copy.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result};
use memtrace_common::unwind::{
    CodeRange, Frame, MAX_FRAMES, Memory, ModuleId, Outcome, Registers, Rule,
};

use crate::gate::is_gate;
use crate::inspect::{Module, Modules, Stamp};
use crate::kernel::{Pages, RawStack, Table};
use crate::process::{Mapping, Process, Root};
use crate::range_map::RangeMap;
use crate::runtime::{Jit, TargetMemory};

/// A module, and the very file through which this process maps it. Probes bind to that file.
pub(super) struct Library {
    pub(super) module: Arc<Module>,
    /// Kept only for an allocator.
    pub(super) file: Option<File>,
    pub(super) stamp: Stamp,
    pub(super) range: Range<u64>,
    pub(super) bias: u64,
}

pub(super) struct Code {
    pub(super) root: Root,
    pub(super) jit: Jit,
    /// A gate is no library.
    ranges: RangeMap<(Option<Rc<Library>>, CodeRange)>,
    /// Every module that was ever mapped, so that no ID changes its meaning during the trace.
    modules: HashMap<ModuleId, Arc<Module>>,
    /// Those of them that have not been passed on yet.
    pub(super) new_modules: Vec<Arc<Module>>,
    /// What could not be read, and why.
    pub(super) problems: BTreeSet<String>,
    pub(super) has_changed: bool,
}

impl Code {
    pub(super) fn new(process: &Process) -> Result<Self> {
        Ok(Self {
            root: process
                .root()
                .context("cannot open its root directory, which takes CAP_SYS_PTRACE")?,
            jit: Jit::default(),
            ranges: RangeMap::default(),
            modules: HashMap::new(),
            new_modules: Vec::new(),
            problems: BTreeSet::new(),
            has_changed: true,
        })
    }

    pub(super) fn replace_all(
        &mut self,
        mappings: &[Mapping],
        process: &Process,
        modules: &mut Modules,
    ) {
        self.remove(0..u64::MAX);
        for mapping in mappings.iter().filter(|mapping| mapping.is_executable) {
            self.add(mapping, process, modules);
        }
    }

    pub(super) fn add(&mut self, mapping: &Mapping, process: &Process, modules: &mut Modules) {
        self.remove(mapping.range.clone());
        self.has_changed = true;
        if is_gate(mapping) {
            self.ranges.insert(
                mapping.range.clone(),
                (None, CodeRange::new(ModuleId::GATE, mapping.range.start)),
            );
            return;
        }
        let file = match mapping.inode {
            0 if mapping.path.as_os_str() == "[vdso]" => modules.vdso(),
            0 => return,
            _ => process.open_mapped(mapping, &self.root).map_err(Into::into),
        };
        match file.and_then(|file| self.open(file, mapping, process, modules)) {
            Ok(Some(library)) => {
                let code = CodeRange::new(library.module.id, library.bias);
                self.ranges.insert(mapping.range.clone(), (Some(Rc::new(library)), code));
            }
            Ok(None) => {}
            Err(error) => {
                _ = self
                    .problems
                    .insert(format!("cannot read {}: {error:#}", mapping.path.display()))
            }
        }
    }

    /// `None` for what is no ELF file's code, such as a JIT's shared memory.
    fn open(
        &mut self,
        file: File,
        mapping: &Mapping,
        process: &Process,
        modules: &mut Modules,
    ) -> Result<Option<Library>> {
        let Some(module) = modules.get(&file, &mapping.path, &self.root)? else {
            return Ok(None);
        };
        let Some(bias) = module.bias(&mapping.range, mapping.offset) else {
            return Ok(None);
        };
        if self.modules.insert(module.id, Arc::clone(&module)).is_none() {
            self.new_modules.push(Arc::clone(&module));
        }
        self.jit.meet(&module, bias, process).context("cannot read its runtime's memory")?;
        let stamp = Stamp::of(&file)?;
        let file = Some(file).filter(|_| !module.plan.allocators.is_empty());
        Ok(Some(Library { module, file, stamp, range: mapping.range.clone(), bias }))
    }

    pub(super) fn remove(&mut self, range: Range<u64>) {
        self.has_changed |= !self.ranges.take(range).is_empty();
    }

    pub(super) fn libraries(&self) -> impl Iterator<Item = &Rc<Library>> {
        self.ranges.iter().filter_map(|(_, (library, _))| library.as_ref())
    }

    /// Executable memory that nothing uses.
    pub(super) fn slack(&self) -> Vec<Range<u64>> {
        let of = |library: &Rc<Library>| {
            library.module.slack(library.bias).find(|slack| {
                library.range.contains(&slack.start) && slack.end <= library.range.end
            })
        };
        self.libraries().filter_map(of).collect()
    }

    pub(super) fn store(&self, pages: &Rc<Pages>) -> std::io::Result<Table> {
        let mut ranges = self.ranges.clone();
        if let Some((walker, _)) = self.jit.walker() {
            ranges.insert(walker.code(), (None, CodeRange::new(ModuleId::RUNTIME, 0)));
        }
        let mut entries = vec![(0, CodeRange::NONE.0)];
        for (range, (_, code)) in ranges.iter() {
            entries.pop_if(|last| last.0 == range.start);
            entries.extend([(range.start, code.0), (range.end, CodeRange::NONE.0)]);
        }
        pages.store(None, entries.into_iter())
    }

    /// Finishes a walk that the kernel handed over, with `bytes` from the stack pointer up.
    pub(super) fn walk(&self, mut registers: Registers, bytes: &[u8]) -> RawStack {
        let walker = self.jit.walker();
        let stack = StackCopy { base: registers.sp, bytes, rest: None };
        let mut frames = Vec::new();
        while frames.len() < MAX_FRAMES {
            let stepped = match walker.filter(|(walker, _)| walker.code().contains(&registers.pc)) {
                Some((walker, memory)) => {
                    let frame = frames.push_mut(Frame::new(ModuleId::RUNTIME, registers.pc));
                    walker.step(
                        &mut registers,
                        &StackCopy { rest: Some(memory), ..stack },
                        frame,
                        &mut 0,
                    )
                }
                None => {
                    let code = self.ranges.get(registers.pc);
                    let frame = frames
                        .push_mut(code.map_or(CodeRange::NONE, |code| code.1).frame(registers.pc));
                    let library = code.and_then(|code| code.0.as_ref());
                    let rule = library
                        .map_or(Rule::UNKNOWN, |library| library.module.rule(frame.address()));
                    registers.step(rule, &stack)
                }
            };
            if let Err(outcome) = stepped {
                return RawStack { frames, outcome };
            }
        }
        RawStack { frames, outcome: Outcome::TooDeep }
    }
}

struct StackCopy<'a> {
    base: u64,
    bytes: &'a [u8],
    /// For a runtime's own structures.
    rest: Option<&'a TargetMemory>,
}

impl Memory for StackCopy<'_> {
    fn read(&self, address: u64) -> Option<u64> {
        let copied = || self.bytes.get(address.checked_sub(self.base)? as usize..)?.first_chunk();
        // What lies just past the copy is the rest of the stack, which has changed since.
        let is_stack = address.wrapping_sub(self.base) < self.bytes.len() as u64 + (64 << 10);
        if is_stack {
            copied().map(|&word| u64::from_le_bytes(word))
        } else {
            self.rest?.read(address)
        }
    }
}
