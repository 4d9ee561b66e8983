//! Keeps one trace to its budget: it takes the readings, asks the governor, and does as that decides.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use memtrace_profile::record::{Account, Weight};
use memtrace_profile::trace::Flows;

use super::carry::Carried;
use super::code_map::CodeMap;
use super::meter::CostMeter;
use super::probes::Probes;
use crate::govern::{BlockCapacity, Decision, GateWish, Governor, Orders, Phase, Source, Watching};
use crate::kernel::{Counters, Kernel, Totals, TraceSlot};
use crate::model::{Budget, Notice, Overrun, RawChange, Settings};
use crate::target::Process;

/// Moved code that could not be given a gate is tried again after this long.
const RETRY: Duration = Duration::from_secs(30);

pub(super) struct CostControl {
    governor: Governor,
    meter: CostMeter,
    cpu_links: Vec<OwnedFd>,
    /// The widest interval between mapping calls that a turn may still bring, and when it last held.
    mapping_interval: (u64, Instant),
    /// What each move to the gate has left for the history, and when.
    carried: Vec<(Instant, Carried)>,
    tried_for_moved_code: Option<Instant>,
    /// What has been given up, and nobody has been told of yet.
    notices: Vec<Notice>,
    slot: Arc<TraceSlot>,
    kernel: Arc<Kernel>,
}

impl CostControl {
    pub(super) fn new(
        kernel: Arc<Kernel>,
        slot: Arc<TraceSlot>,
        budget: Budget,
        settings: &Settings,
        process: &Process,
    ) -> Self {
        let mut meter = CostMeter::new(Arc::clone(&kernel), Arc::clone(&slot), process);
        let first = meter.usage(process, 0);
        Self {
            governor: Governor::new(budget, settings.sampling, settings.max_blocks.into(), first),
            meter,
            cpu_links: Vec::new(),
            mapping_interval: (0, first.at),
            carried: Vec::new(),
            tried_for_moved_code: None,
            notices: Vec::new(),
            slot,
            kernel,
        }
    }

    pub(super) fn set_budget(&mut self, budget: Budget) {
        self.governor.set_budget(budget);
    }

    /// The budget that surveys get a part of. Even a trace without a budget has that of `--pid` here.
    pub(super) fn survey_budget(&self) -> Budget {
        Budget(self.governor.budget().0.min(Budget::FOR_PID.0))
    }

    /// The share of one core that the process can get.
    pub(super) fn cores(&self) -> f64 {
        self.meter.cores().clamp(0.05, 1.0)
    }

    pub(super) fn overhead(&self) -> f64 {
        self.governor.overhead()
    }

    pub(super) fn wants_reading(&self, now: Instant) -> bool {
        self.governor.wants_reading(now)
    }

    fn orders(&self) -> Orders {
        self.governor.orders(self.slot.blocks())
    }

    pub(super) fn steer(&self, probes: &mut Probes, process: &Process) {
        probes.steer(self.orders().heap, process);
    }

    /// Samples the process's CPU time as often as it can afford. The events are opened anew, because
    /// the period of those that threads have inherited cannot be changed.
    pub(super) fn sample_cpu(&mut self, process: &Process) {
        self.stop_sampling_cpu();
        let Some(stride) = self.orders().cpu_stride else { return };
        self.slot.set_cpu_stride(stride);
        match self.kernel.sample_cpu(process, stride) {
            Ok(links) => self.cpu_links = links,
            Err(error) => self.notices.push(Notice::NoCpuSamples { cause: format!("{error:#}") }),
        }
        self.meter.set_cpu_timers(!self.cpu_links.is_empty());
    }

    pub(super) fn samples_cpu(&self) -> bool {
        !self.cpu_links.is_empty()
    }

    pub(super) fn stop_sampling_cpu(&mut self) {
        self.cpu_links.clear();
        self.meter.set_cpu_timers(false);
    }

    /// Takes a reading, and acts on it. Returns whether there was anything to do.
    pub(super) fn enforce(
        &mut self,
        probes: &mut Probes,
        code: &CodeMap,
        process: &Process,
    ) -> Result<bool> {
        let mut decisions =
            self.governor.on_usage(self.meter.usage(process, probes.others()), probes.watching());
        let (mut has_acted, mut outcome) = (!decisions.is_empty(), Ok(()));
        if let Some(file) = self.wants_gate_for_moved_code(probes, code) {
            let reason = Notice::GateForMovedCode { file };
            (has_acted, outcome) =
                (true, self.move_to_gates(reason, &mut decisions, probes, code, process));
        }
        while let Some(decision) = decisions.pop() {
            let done = match decision {
                Decision::MoveToGate(overrun) => self.move_to_gates(
                    Notice::MovedToGate(overrun),
                    &mut decisions,
                    probes,
                    code,
                    process,
                ),
                Decision::Throttle(source, overrun) => {
                    self.throttle(source, overrun, probes, process);
                    Ok(())
                }
                Decision::Enter(phase, overrun) => {
                    self.notices.extend(overrun.map(Notice::WatchedInBursts));
                    self.meter.set_recording(phase == Phase::Record, Instant::now());
                    probes.enter(phase, process)
                }
            };
            outcome = outcome.and(done);
        }
        outcome.map(|()| has_acted)
    }

    /// The name of a file that only a gate can watch, if it is time to try for one.
    fn wants_gate_for_moved_code(&mut self, probes: &Probes, code: &CodeMap) -> Option<String> {
        let (Watching::Directly(wish) | Watching::BothWays(wish)) = probes.watching() else {
            return None;
        };
        let is_due = wish != GateWish::Never
            && self.tried_for_moved_code.is_none_or(|at| at.elapsed() > RETRY);
        let file = is_due.then(|| probes.out_of_reach(code).pop())??;
        self.tried_for_moved_code = Some(Instant::now());
        Some(file)
    }

    /// What the governor decides after the move is added to `decisions`.
    fn move_to_gates(
        &mut self,
        reason: Notice,
        decisions: &mut Vec<Decision>,
        probes: &mut Probes,
        code: &CodeMap,
        process: &Process,
    ) -> Result<()> {
        let carried = probes.move_to_gates(code, process, self.orders().heap, reason);
        let usage = self.meter.usage(process, probes.others());
        decisions.extend(self.governor.on_move(usage, probes.watching()));
        let mut carried = carried?;
        self.notices.extend(carried.notice.take());
        self.carried.push((Instant::now(), carried));
        Ok(())
    }

    fn throttle(
        &mut self,
        source: Source,
        overrun: Option<Overrun>,
        probes: &mut Probes,
        process: &Process,
    ) {
        let notice = match source {
            Source::Gate => {
                self.steer(probes, process);
                Notice::SampledLess
            }
            Source::Mappings => {
                let interval = self.orders().mapping_interval;
                self.slot.set_mapping_interval(interval);
                self.mapping_interval = (self.mapping_interval.0.max(interval), Instant::now());
                Notice::MappingsSampled
            }
            Source::CpuSamples => {
                self.sample_cpu(process);
                Notice::FewerCpuSamples
            }
            Source::CpuTimers => {
                self.sample_cpu(process);
                Notice::CpuSamplesPaused
            }
        };
        self.notices.extend(overrun.map(notice));
    }

    /// Makes up for the readings that were not taken up to a turn at which the process was all but idle.
    /// Without them, the cost of a sudden burst would be spread over all of that time.
    pub(super) fn on_idle_turn(&mut self, totals: Totals, at: Instant) {
        if let Some(usage) = self.meter.idle_usage(totals, at) {
            self.governor.on_past_usage(usage);
        }
    }

    /// The flows of a turn that `began` then, for a trace that was watched `until` then. Any corrections
    /// that are due are added to the turn's `changes`.
    pub(super) fn on_turn(
        &mut self,
        counters: Counters,
        changes: &mut Vec<RawChange>,
        [began, until]: [Instant; 2],
        probes: &Probes,
    ) -> Flows {
        let mut allocated = Weight::default();
        for change in changes.iter().filter(|change| change.account == Account::Heap) {
            allocated += change.allocated;
        }
        self.meter.on_allocated(allocated);
        let gated = if probes.has_gate() { allocated.objects } else { 0 };
        let mut flows = self.meter.take_flows(counters, until, probes.gate_interval(), gated);
        flows.mapping_interval = self.mapping_interval.0;
        if self.mapping_interval.1 < began {
            self.mapping_interval.0 = self.orders().mapping_interval;
        }
        // An earlier turn may not have had the blocks that the corrections are for.
        for (_, carried) in self.carried.extract_if(.., |(moved, _)| *moved < began) {
            flows.sample_interval = flows.sample_interval.max(carried.interval);
            changes.extend(carried.changes);
        }
        flows
    }

    /// Tunes the sampling, after the turn that ends a whole second.
    pub(super) fn on_second(
        &mut self,
        capacity: BlockCapacity,
        held_bytes: u64,
        probes: &mut Probes,
        process: &Process,
    ) {
        let count =
            self.meter.take_sample_count(probes.watching(), probes.gate_interval(), held_bytes);
        self.governor.on_second(count, capacity);
        self.steer(probes, process);
    }

    pub(super) fn take_notices(&mut self) -> Vec<Notice> {
        std::mem::take(&mut self.notices)
    }
}
