//! Turns one trace's hashes and addresses into numbered stacks of named locations.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::sync::Arc;

use memtrace_common::ledger::StackHash;
use memtrace_common::unwind::{Frame, ModuleId, Outcome};
use memtrace_profile::record::{
    Account, Change, CodeKind, Cut, Function, Location, LocationId, Stack, StackId, Update,
};
use memtrace_profile::trace::{Levels, Trace};

use super::symbols::Symbols;
use crate::collect::{RawChange, RawUpdate};
use crate::inspect::Module;
use crate::kernel::RawStack;

/// Every sampled instruction makes a stack of its own, without end. Later ones count as lost.
const MAX_CPU_STACKS: u64 = 200_000;
/// Past this many, a stack keeps only its innermost frames, which still name a leak.
const MAX_WHOLE_STACKS: usize = 500_000;
const INNERMOST_FRAMES: usize = 6;
/// Past this many, new ones count as lost.
const MAX_HASHES: usize = 3_000_000;
/// Functions that only pass a request on to `malloc`.
const SHIMS: [&str; 5] = ["operator new", "__rust_", "__rustc::__r", "__rdl_", "__rg_"];
/// tcmalloc replaces these for the whole program, so to be in one says nothing of who asked.
const SYSTEM_CALLS: [&str; 5] = ["mmap", "mmap64", "mremap", "sbrk", "__sbrk"];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Part {
    Program,
    Shim,
    SystemCall,
    Allocator,
}

enum Known {
    /// A stack is named when a change first needs it, which also tells what it is a stack of.
    Unnamed(RawStack),
    Named(StackId),
    /// The allocator getting memory for its heap.
    Allocators,
}

#[derive(Default)]
pub(super) struct TraceNames {
    trace: Trace,
    modules: HashMap<ModuleId, Arc<Module>>,
    locations: HashMap<Frame, (LocationId, Part)>,
    by_hash: HashMap<StackHash, Known>,
    /// By a hash of the locations: the kernel may report one stack under many hashes.
    by_content: HashMap<u64, StackId>,
    cpu_stacks: u64,
    totals: Levels,
}

impl TraceNames {
    pub(super) fn is_live(&self) -> bool {
        self.trace.is_live()
    }

    pub(super) fn modules(&self) -> impl Iterator<Item = &Module> {
        self.modules.values().map(Arc::as_ref)
    }

    pub(super) fn name(&mut self, raw: RawUpdate, symbols: &mut Symbols) -> Update {
        let RawUpdate { trace, mut point, modules, names, stacks, changes, allocators } = raw;
        self.trace.clone_from(&trace);
        self.modules.extend(modules.into_iter().map(|module| (module.id, module)));
        for (hash, mut stack) in stacks {
            if self.by_content.len() >= MAX_WHOLE_STACKS && stack.frames.len() > INNERMOST_FRAMES {
                stack = RawStack {
                    frames: stack.frames[..INNERMOST_FRAMES].into(),
                    outcome: Outcome::NewCode,
                };
            }
            if self.by_hash.len() < MAX_HASHES {
                self.by_hash.entry(hash).or_insert(Known::Unnamed(stack));
            } else if !self.by_hash.contains_key(&hash) {
                point.flows.losses.add(memtrace_profile::trace::Loss::Stacks, 1);
            }
        }
        let mut update = Update { trace, ..Update::default() };
        for (frame, location) in names {
            let next = (LocationId(self.locations.len() as u32), Part::Program);
            update.locations.push((self.locations.entry(frame).or_insert(next).0, location));
        }
        for RawChange { account, stack, origin, born, allocated, freed } in changes {
            let mut id = |hash| self.stack(hash, account, symbols, &mut update);
            if id(origin).is_none() {
                allocators.add(origin);
                continue;
            }
            let Some(stack) = id(stack) else { continue };
            let [allocated, freed] =
                [allocated, freed].map(|weight| memtrace_profile::record::Weight {
                    bytes: weight.bytes,
                    objects: weight.objects,
                    variance: weight.variance,
                });
            let born = memtrace_profile::time::Tick(born);
            update.changes.push((account, Change { stack, born, allocated, freed }));
            let adjust = |total: &mut u64, more: u64, less: u64| {
                *total = total.wrapping_add(more).wrapping_sub(less)
            };
            match account {
                Account::Heap => {
                    adjust(&mut self.totals.heap_bytes, allocated.bytes, freed.bytes);
                    adjust(&mut self.totals.heap_objects, allocated.objects, freed.objects);
                    adjust(&mut point.flows.allocated_bytes, allocated.bytes, 0);
                }
                Account::Mapped => {
                    adjust(&mut self.totals.mapped_bytes, allocated.bytes, freed.bytes)
                }
                Account::Cpu => {}
            }
        }
        let Levels { heap_bytes, heap_objects, mapped_bytes, .. } = self.totals;
        point.levels = Levels { heap_bytes, heap_objects, mapped_bytes, ..point.levels };
        Update { point: Some(point), ..update }
    }

    /// The locations in the module with this build ID, named anew.
    pub(super) fn rename(&self, build_id: &str, symbols: &mut Symbols) -> Option<Update> {
        let is_in_module = |frame: &Frame| {
            self.modules
                .get(&frame.module())
                .is_some_and(|module| module.build_id.as_deref() == Some(build_id))
        };
        let affected = self.locations.iter().filter(|(frame, _)| is_in_module(frame));
        let locations: Vec<_> =
            affected.map(|(&frame, &(id, _))| (id, self.locate(frame, symbols))).collect();
        (!locations.is_empty()).then(|| Update {
            trace: self.trace.clone(),
            locations,
            ..Update::default()
        })
    }

    /// `None` for the stack of a mapping that an allocator made.
    fn stack(
        &mut self,
        hash: StackHash,
        account: Account,
        symbols: &mut Symbols,
        update: &mut Update,
    ) -> Option<StackId> {
        if account == Account::Cpu && matches!(self.by_hash.get(&hash), Some(Known::Unnamed(_))) {
            self.cpu_stacks += 1;
            if self.cpu_stacks > MAX_CPU_STACKS {
                self.by_hash.remove(&hash);
            }
        }
        let hash = if self.by_hash.contains_key(&hash) { hash } else { StackHash::LOST };
        let raw = match self.by_hash.get(&hash) {
            Some(&Known::Named(id)) => return Some(id),
            Some(Known::Allocators) => return None,
            Some(Known::Unnamed(raw)) => raw.clone(),
            None => RawStack { frames: Vec::new(), outcome: Outcome::NewCode },
        };
        let mut frames: Vec<_> =
            raw.frames.iter().rev().map(|&frame| self.location(frame, symbols, update)).collect();
        let mut callers = frames.iter().take_while(|(_, part)| *part != Part::SystemCall);
        if account == Account::Mapped && callers.any(|(_, part)| *part == Part::Allocator) {
            self.by_hash.insert(hash, Known::Allocators);
            return None;
        }
        while account == Account::Heap
            && frames.len() > 1
            && frames.pop_if(|(_, part)| *part == Part::Shim).is_some()
        {}

        let stack = Stack {
            locations: frames.into_iter().map(|(id, _)| id).collect(),
            cut: cut(raw.outcome),
        };
        let (next, content) =
            (StackId(self.by_content.len() as u32), self.by_content.hasher().hash_one(&stack));
        let id = *self.by_content.entry(content).or_insert_with(|| {
            update.stacks.push((next, stack));
            next
        });
        self.by_hash.insert(hash, Known::Named(id));
        Some(id)
    }

    fn location(
        &mut self,
        frame: Frame,
        symbols: &mut Symbols,
        update: &mut Update,
    ) -> (LocationId, Part) {
        if let Some(&known) = self.locations.get(&frame) {
            return known;
        }
        let location = self.locate(frame, symbols);
        let name = location.functions.first().map(|function| function.name.as_str());
        let part = match self.modules.get(&frame.module()) {
            _ if name.is_some_and(|name| SYSTEM_CALLS.contains(&name)) => Part::SystemCall,
            Some(module) if module.plan.owns(frame.address(), name) => Part::Allocator,
            _ if name.is_some_and(is_shim) => Part::Shim,
            _ => Part::Program,
        };
        let id = LocationId(self.locations.len() as u32);
        self.locations.insert(frame, (id, part));
        update.locations.push((id, location));
        (id, part)
    }

    fn locate(&self, frame: Frame, symbols: &mut Symbols) -> Location {
        if frame.module() == ModuleId::KERNEL {
            // The kernel's addresses are a secret, and a recording may go anywhere.
            let (functions, offset) = symbols
                .kernel_function(frame.0)
                .map(|(function, offset)| (vec![function], offset))
                .unwrap_or_default();
            return Location {
                kind: CodeKind::Kernel,
                library: "[kernel]".to_owned(),
                build_id: None,
                offset,
                functions,
            };
        }
        let offset = frame.address();
        match self.modules.get(&frame.module()) {
            Some(module) => Location {
                kind: CodeKind::Native,
                library: module.name.clone(),
                build_id: module.build_id.clone(),
                offset,
                functions: symbols.functions(module, offset),
            },
            None if frame.module() == ModuleId::GATE => {
                let name = "[memtrace gate]".to_owned();
                let functions = vec![Function { name: name.clone(), ..Function::default() }];
                Location { library: name, offset, functions, ..Location::default() }
            }
            None => Location::anonymous(offset),
        }
    }
}

fn is_shim(name: &str) -> bool {
    SHIMS.iter().any(|prefix| name.starts_with(prefix))
        && (name.contains("new") || name.contains("alloc"))
}

fn cut(outcome: Outcome) -> Option<Cut> {
    match outcome {
        Outcome::Complete => None,
        Outcome::TooDeep => Some(Cut::TooDeep),
        Outcome::Unreadable => Some(Cut::Unreadable),
        Outcome::NoRule => Some(Cut::NoUnwindTable),
        Outcome::NewCode => Some(Cut::Lost),
    }
}
