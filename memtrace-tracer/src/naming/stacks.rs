//! Turns one trace's hashes and addresses into numbered stacks of named locations.

use std::collections::HashMap;
use std::hash::BuildHasher;

use memtrace_common::frame::ModuleId;
use memtrace_common::ledger::StackHash;
use memtrace_profile::record::{Account, Change, Cut, Stack, StackId, Update};
use memtrace_profile::text::printable;
use memtrace_profile::trace::{Loss, Trace};

use super::coverage::Coverage;
use super::locations::{Locations, Part};
use super::symbols::Symbols;
use super::totals::Totals;
use crate::model::{RawChange, RawStack, RawUpdate};

/// Every sampled instruction makes a stack of its own, without end. Past this many, they count as lost.
const MAX_CPU_STACKS: u64 = 200_000;
/// Past this many stacks, a new one keeps only its innermost frames, which still name a leak.
const MAX_WHOLE_STACKS: usize = 500_000;
const INNERMOST_FRAMES: usize = 6;
/// Past this many hashes, a new stack counts as lost.
const MAX_HASHES: usize = 3_000_000;
/// Past this many notices about names, a new one is only logged.
const MAX_NOTICES: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Known {
    Named(StackId),
    /// The stack is the allocator getting memory for its heap.
    Allocators,
}

#[derive(Default)]
pub(super) struct TraceNames {
    /// The trace as the tracer last described it, which is without `notices`.
    trace: Trace,
    notices: Vec<String>,
    locations: Locations,
    by_hash: HashMap<StackHash, Known>,
    /// The key is a hash of the locations, since the kernel may report one stack under many hashes.
    by_content: HashMap<u64, StackId>,
    cpu_stacks: u64,
    totals: Totals,
    coverage: Coverage,
}

impl TraceNames {
    pub(super) fn is_live(&self) -> bool {
        self.trace.is_live()
    }

    pub(super) fn awaits_debug_files(&self) -> bool {
        self.locations.awaits_debug_files()
    }

    /// Whether any of its stacks passes through the binary with this fingerprint.
    pub(super) fn has_frames_in(&self, fingerprint: u64) -> bool {
        self.locations.has_any_in(fingerprint)
    }

    pub(super) fn number_of(&self, hash: StackHash) -> Option<StackId> {
        match self.by_hash.get(&hash).filter(|_| hash != StackHash::LOST)? {
            Known::Named(id) => Some(*id),
            Known::Allocators => None,
        }
    }

    /// Returns the update with names, and the stacks that have turned out to be the allocator's.
    pub(super) fn name(
        &mut self,
        raw: RawUpdate,
        symbols: &mut Symbols,
    ) -> (Update, Vec<StackHash>) {
        let RawUpdate { trace, mut point, names, mut stacks, changes, extras } = raw;
        self.trace = trace;
        names.into_iter().for_each(|(frame, location)| self.locations.set_name(frame, location));
        stacks.retain(|hash, _| !self.by_hash.contains_key(hash));
        let (mut update, mut allocators) = (Update::default(), Vec::new());
        for RawChange { account, stack, origin, born, allocated, freed } in changes {
            // A stack is named when a change first needs it, which also tells what it is a stack of.
            let [origin, stack] = [origin, stack].map(|hash| {
                if self.by_hash.len() >= MAX_HASHES && stacks.remove(&hash).is_some() {
                    point.flows.losses.add(Loss::Stacks, 1);
                }
                if let Some(raw) = stacks.remove(&hash).filter(|_| self.admits(account)) {
                    let known = self.learn(hash, raw, account, symbols, &mut update);
                    allocators.extend((known == Known::Allocators).then_some(hash));
                }
                let known = self.by_hash.get(&hash).or(self.by_hash.get(&StackHash::LOST)).copied();
                known.unwrap_or_else(|| {
                    self.learn(StackHash::LOST, RawStack::lost(), account, symbols, &mut update)
                })
            });
            if let (Known::Named(_), Known::Named(stack)) = (origin, stack) {
                update.changes.push((account, Change { stack, born, allocated, freed }));
            }
        }
        self.totals.add(&update.changes, extras.rise, &mut point);
        // A trace that is known to be blind has a better reason to give.
        if !self.trace.blind && self.coverage.check(&point.flows, extras) {
            self.coverage.notice().inspect(|gap| tracing::warn!("{}: {gap}", self.trace));
        }
        let locations = self.locations.take_new(symbols);
        (Update { trace: self.describe(), point: Some(point), locations, ..update }, allocators)
    }

    /// Returns an update with the better names from the debug files that have arrived, if there are any.
    pub(super) fn rename(&mut self, symbols: &mut Symbols) -> Option<Update> {
        self.locations.rename(symbols);
        let locations =
            Some(self.locations.take_new(symbols)).filter(|renamed| !renamed.is_empty())?;
        Some(Update { trace: self.describe(), locations, ..Update::default() })
    }

    /// The trace with the notices about its names. Those that are new are logged.
    fn describe(&mut self) -> Trace {
        for notice in self.locations.take_notices() {
            tracing::warn!("{}: {}", self.trace, printable(&notice.to_string()));
            self.notices.push(notice.to_string());
        }
        self.notices.truncate(MAX_NOTICES);
        let mut trace = self.trace.clone();
        trace.notices.splice(..0, self.coverage.notice().map(|gap| gap.to_string()));
        trace.notices.extend_from_slice(&self.notices);
        trace.blind |= self.coverage.notice().is_some();
        trace
    }

    /// Counts a new stack against the limit of its account, and returns whether it is within that.
    fn admits(&mut self, account: Account) -> bool {
        self.cpu_stacks += u64::from(account == Account::Cpu);
        account != Account::Cpu || self.cpu_stacks <= MAX_CPU_STACKS
    }

    fn learn(
        &mut self,
        hash: StackHash,
        mut raw: RawStack,
        account: Account,
        symbols: &mut Symbols,
        update: &mut Update,
    ) -> Known {
        if self.by_content.len() >= MAX_WHOLE_STACKS && raw.frames.len() > INNERMOST_FRAMES {
            raw.frames.truncate(INNERMOST_FRAMES);
            raw.cut = Some(Cut::Lost);
        }
        // One gate lies between Python and `malloc` for some calls, which would split a line's stacks.
        raw.frames.retain(|frame| account != Account::Heap || frame.module() != ModuleId::GATE);
        let number = |&frame| self.locations.number(frame, raw.binary_of(frame), symbols);
        let mut frames: Vec<_> = raw.frames.iter().rev().map(number).collect();
        let mut callers = frames.iter().take_while(|(_, part)| *part != Part::SystemCall);
        if account == Account::Mapped && callers.any(|(_, part)| *part == Part::Allocator) {
            self.by_hash.insert(hash, Known::Allocators);
            return Known::Allocators;
        }
        while account == Account::Heap
            && frames.len() > 1
            && frames.pop_if(|(_, part)| *part == Part::Shim).is_some()
        {}

        let stack =
            Stack { locations: frames.into_iter().map(|(id, _)| id).collect(), cut: raw.cut };
        let (next, content) =
            (StackId(self.by_content.len() as u32), self.by_content.hasher().hash_one(&stack));
        let id = *self.by_content.entry(content).or_insert_with(|| {
            update.stacks.push((next, stack));
            next
        });
        self.by_hash.insert(hash, Known::Named(id));
        Known::Named(id)
    }
}
