//! Brings the heap profile of a Go program into its trace's ledger.

use std::collections::HashMap;
use std::fs::File;
use std::time::{Duration, Instant};

use anyhow::Context;
use memtrace_binary::GoNames;
use memtrace_common::address::{Address, Bias};
use memtrace_common::ledger::StackHash;
use memtrace_profile::time::Tick;

use super::code_map::CodeMap;
use super::cohorts::Cohorts;
use super::library::Library;
use crate::gate::open_memory;
use crate::model::{Notice, RawChange, RawStack};
use crate::runtime::{Buckets, MAX_BUCKETS, ProfileRate, Totals, physical_frames};
use crate::target::{Process, TargetMemory, thread_cpu_time};

/// A reading that takes more CPU time than this is followed by a pause, which is so many times as long.
const QUICK: Duration = Duration::from_millis(5);
const PAUSE_FACTOR: u32 = 200;
const MAX_PAUSE: Duration = Duration::from_secs(60);

pub(super) struct GoHeap {
    file: String,
    bias: Bias,
    names: GoNames,
    head: Address,
    rate: ProfileRate,
    /// The user has allowed a profile that is off to be turned on.
    may_turn_on: bool,
    memory: TargetMemory,
    buckets: Buckets,
    cohorts: Cohorts,
    next_reading: Instant,
    /// The rate at the last reading, which is 0 if the profile was off.
    last_rate: u64,
    /// The last reading, until the ledger has had it.
    totals: HashMap<StackHash, Totals>,
    new_stacks: HashMap<StackHash, RawStack>,
    problem: Option<Notice>,
}

impl GoHeap {
    /// `None` if the library has no heap profile that can be found.
    pub(super) fn of(
        library: &Library,
        process: &Process,
        may_turn_on: bool,
    ) -> Option<Result<Self, Notice>> {
        let (profile, bias) = (library.binary().go()?.heap_profile()?, library.bias());
        let file = library.binary().name().to_owned();
        let open = || {
            let memory =
                if may_turn_on { open_memory(process)? } else { File::open(process.path("mem"))? };
            anyhow::Ok(Self {
                file: file.clone(),
                bias,
                names: GoNames::of(library.binary()).context("its file has been overwritten")?,
                head: bias.apply(profile.buckets),
                rate: ProfileRate::new(bias.apply(profile.rate), memory),
                may_turn_on,
                memory: TargetMemory::open(process)?,
                buckets: Buckets::default(),
                cohorts: Cohorts::default(),
                next_reading: Instant::now(),
                last_rate: 0,
                totals: HashMap::new(),
                new_stacks: HashMap::new(),
                problem: None,
            })
        };
        // Whatever is done to a process fails when it exits, and that is no news.
        let opened = Some(open()).filter(|opened| opened.is_ok() || !process.is_gone())?;
        Some(opened.map_err(|error| Notice::GoHeapUnread { file, cause: format!("{error:#}") }))
    }

    /// Turns the profile on, if that is allowed. A program that has just started turns it off once more.
    pub(super) fn keep_on(&self) {
        if self.may_turn_on {
            // This fails only if the process has gone.
            let _ = self.rate.turn_on();
        }
    }

    /// Takes the last reading, and undoes [`Self::keep_on`].
    pub(super) fn finish(&mut self, code: &CodeMap, process: &Process) {
        self.next_reading = Instant::now();
        self.read_if_due(code, process);
        self.release();
    }

    fn release(&mut self) {
        if std::mem::take(&mut self.may_turn_on) {
            // This fails only if the process has gone.
            let _ = self.rate.restore();
        }
    }

    /// Reads the profile, unless that would take too much of memtrace's time.
    pub(super) fn read_if_due(&mut self, code: &CodeMap, process: &Process) {
        let (begun, file) = (Instant::now(), self.file.clone());
        let Some(Ok(rate)) = (begun >= self.next_reading).then(|| self.rate.get()) else { return };
        self.last_rate = rate;
        if rate == 0 {
            self.problem = Some(Notice::GoProfileOff { file });
            return;
        }
        let used = thread_cpu_time();
        self.memory.forget();
        let Some(totals) = self.buckets.read(self.head.0, rate, &self.memory) else {
            let cause = "its list of stacks makes no sense".to_owned();
            self.problem = (!process.is_dying()).then_some(Notice::GoHeapUnread { file, cause });
            return;
        };
        let took = thread_cpu_time().saturating_sub(used);
        self.next_reading =
            if took > QUICK { begun + MAX_PAUSE.min(took * PAUSE_FACTOR) } else { begun };
        for &hash in totals.keys().filter(|&&hash| !self.cohorts.knows(hash)) {
            let addresses = self.buckets.addresses(hash, &self.memory).unwrap_or_default();
            let (addresses, outcome) = physical_frames(&addresses, &self.names, self.bias);
            let mut stack =
                RawStack::new(addresses.into_iter().map(|it| code.locate(it).0).collect(), outcome);
            code.attach_binaries(&mut stack);
            self.new_stacks.insert(hash, stack);
        }
        self.memory.reread();
        let cause = format!("it has more than {MAX_BUCKETS} stacks and sizes");
        self.problem = self.buckets.is_cut().then_some(Notice::GoHeapUnread { file, cause });
        self.totals = totals;
    }

    /// Adds what has changed up to the last reading, and the stacks that are new.
    pub(super) fn take_changes(
        &mut self,
        now: Tick,
        changes: &mut Vec<RawChange>,
        stacks: &mut HashMap<StackHash, RawStack>,
    ) {
        stacks.extend(std::mem::take(&mut self.new_stacks));
        for (stack, totals) in std::mem::take(&mut self.totals) {
            self.cohorts.follow(stack, totals, now, changes);
        }
    }

    /// The mean number of bytes between the runtime's samples, or 0 if it takes all or none.
    pub(super) fn interval(&self) -> u64 {
        if self.last_rate > 1 { self.last_rate } else { 0 }
    }

    /// What reports must say of this heap, as it stands now.
    pub(super) fn notices(&self) -> Vec<Notice> {
        let late = ProfileRate::is_ours(self.last_rate).then_some(Notice::GoProfileTurnedOn);
        let ages = (self.last_rate != 0).then_some(Notice::GoHeapHasNoAges);
        [self.problem.clone(), late, ages].into_iter().flatten().collect()
    }
}

/// A memtrace that fails drops its traces without ending them.
impl Drop for GoHeap {
    fn drop(&mut self) {
        self.release();
    }
}
