//! Holds one trace to its budget. docs/architecture.md has a diagram of these states.

use std::time::{Duration, Instant};

use super::backoff::Backoff;
use super::bursts::{Bursts, HEAP_SHARE, Phase};
use super::sampling::{BlockCapacity, SampleCount, SamplingControl, SamplingOrders};
use super::throttle::{Source, Throttle};
use super::usage::{Stretch, Usage, WINDOW, Window};
use crate::model::{Budget, Overrun, Sampling};

/// How often the governor wants a reading.
pub(crate) const STEP: Duration = Duration::from_millis(250);

/// `--sample auto` spends this share of what the process can get, or a fifth of a smaller budget.
const SAMPLING_SHARE: f64 = 0.01;
/// A process with time to spare keeps its throughput under direct probes, but answers more slowly. It
/// moves to the gate if they slow its work by more than the budget for this long, and take a good part
/// of the budget too.
const STRAIN: Duration = Duration::from_secs(3);

/// How a trace's allocators are watched at the moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Watching {
    /// No allocator has a gate, and there may be none at all.
    Directly(GateWish),
    /// Some allocators have a gate, and some have direct probes.
    BothWays(GateWish),
    ThroughGates,
}

/// When direct probes should give way to a gate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum GateWish {
    Never,
    WhenBusy,
    /// A gate was asked for, and has waited only for a thread that could be borrowed.
    WhenActive,
}

/// Where an `Overrun` is optional it comes only the first time, since the user is told only once.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Decision {
    /// Put gates in place of the direct probes, and tell [`Governor::on_move`] how that went.
    MoveToGate(Overrun),
    /// Carry out the new orders, in which this source is sampled more or less often than before.
    Throttle(Source, Option<Overrun>),
    /// Put on and take off the direct probes as this phase needs.
    Enter(Phase, Option<Overrun>),
}

/// All that the kernel and the gates are to be told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Orders {
    pub(crate) heap: SamplingOrders,
    pub(crate) mapping_interval: u64,
    /// There is none while CPU time is not to be sampled.
    pub(crate) cpu_stride: Option<u64>,
}

pub(crate) struct Governor {
    budget: Budget,
    window: Window,
    /// There are no bursts while the heap is watched all the time.
    bursts: Option<Bursts>,
    sampling: SamplingControl,
    /// Each throttle comes with whether the user has been told of it.
    throttles: [(Throttle, bool); 4],
    has_used_bursts: bool,
    /// The overhead over the last second, or over the last burst with its rest.
    overhead: f64,
    last: Usage,
    /// The last time that direct probes were not a strain on the process.
    at_ease: Instant,
    moves: Backoff,
}

impl Governor {
    pub(crate) fn new(budget: Budget, sampling: Sampling, max_blocks: u64, first: Usage) -> Self {
        let sources = [Source::Gate, Source::Mappings, Source::CpuSamples, Source::CpuTimers];
        Self {
            budget,
            window: Window::new(first),
            bursts: None,
            sampling: SamplingControl::new(sampling, max_blocks),
            throttles: sources.map(|source| (Throttle::new(source, first), false)),
            has_used_bursts: false,
            overhead: 0.0,
            last: first,
            at_ease: first.at,
            moves: Backoff::new(first.at),
        }
    }

    pub(crate) fn budget(&self) -> Budget {
        self.budget
    }

    pub(crate) fn set_budget(&mut self, budget: Budget) {
        self.budget = budget;
    }

    pub(crate) fn overhead(&self) -> f64 {
        self.overhead
    }

    /// Whether a reading is due. A trace that costs next to nothing can do with every other step.
    pub(crate) fn wants_reading(&self, now: Instant) -> bool {
        let is_calm = self.bursts.is_none() && self.overhead < self.budget.0.min(1.0) / 20.0;
        // Steps do not come exactly on time, so each limit lies between two of them.
        now.saturating_duration_since(self.last.at) > STEP * if is_calm { 7 } else { 3 } / 4
    }

    pub(crate) fn on_usage(&mut self, now: Usage, watching: Watching) -> Vec<Decision> {
        let earlier = self.window.advance(now);
        let second = now.since(&earlier, WINDOW);
        (self.last, self.overhead) = (now, second.overhead());
        let (overhead, budget) = (self.overhead, self.budget);
        let overrun = Overrun { overhead, hits_per_second: second.hits_per_second, budget };
        let mut decisions = self.throttle(&second, watching, overrun);
        decisions.extend(match watching {
            Watching::Directly(wish) | Watching::BothWays(wish) => {
                if self.should_move(wish, &second) {
                    Some(Decision::MoveToGate(overrun))
                } else if self.bursts.is_none() && self.is_heap_over(&second) {
                    self.bursts = Some(Bursts::new(earlier, now, overhead));
                    Some(Decision::Enter(
                        Phase::Tail,
                        first_time(&mut self.has_used_bursts, overrun),
                    ))
                } else {
                    self.step_bursts()
                }
            }
            Watching::ThroughGates => self.step_bursts(),
        });
        decisions
    }

    /// Takes in a reading that comes too late to be acted on.
    pub(crate) fn on_past_usage(&mut self, then: Usage) {
        self.window.advance(then);
        self.last = then;
    }

    fn throttle(
        &mut self,
        second: &Stretch,
        watching: Watching,
        overrun: Overrun,
    ) -> Vec<Decision> {
        let gate_interval = self.orders(self.last.blocks).heap.gate.interval;
        let adjust = |(throttle, was_told): &mut (Throttle, bool)| {
            let in_force = match throttle.source() {
                Source::Gate if matches!(watching, Watching::Directly(_)) => return None,
                // An interval saves nothing until it is wider than the blocks.
                Source::Gate => gate_interval.max(self.last.mean_block),
                Source::Mappings => second.mean_mapping,
                Source::CpuTimers if throttle.level() == 0 && second.costs.cpu_timers.is_zero() => {
                    return None;
                }
                Source::CpuSamples | Source::CpuTimers => 1,
            };
            (throttle.adjust(self.last, second, in_force, self.budget))
                .then(|| Decision::Throttle(throttle.source(), first_time(was_told, overrun)))
        };
        self.throttles.iter_mut().filter_map(adjust).collect()
    }

    fn is_heap_over(&self, second: &Stretch) -> bool {
        let Budget(budget) = self.budget;
        second.overhead() > budget && second.share(second.costs.heap) > budget * HEAP_SHARE
    }

    fn should_move(&mut self, wish: GateWish, second: &Stretch) -> bool {
        let (Budget(budget), heap, now) = (self.budget, second.costs.heap, self.last.at);
        let is_strained = second.share(heap) > budget * Budget::STRAIN_SHARE
            && heap.div_duration_f64(second.own) > budget;
        if !is_strained {
            self.at_ease = now;
        }
        let is_busy =
            self.bursts.is_some() || self.is_heap_over(second) || now - self.at_ease >= STRAIN;
        self.moves.is_due(now)
            && match wish {
                GateWish::Never => false,
                GateWish::WhenBusy => is_busy,
                GateWish::WhenActive => is_busy || second.hits_per_second > 0.0,
            }
    }

    fn step_bursts(&mut self) -> Option<Decision> {
        let bursts = self.bursts.as_mut()?;
        let before = bursts.phase();
        let calm_since = bursts.step(self.last, self.budget);
        let phase = bursts.phase();
        self.overhead = bursts.overhead();
        if let Some(start) = calm_since {
            (self.bursts, self.window) = (None, Window::new(start));
        }
        (phase != before).then_some(Decision::Enter(phase, None))
    }

    /// Takes in the reading after an attempt to move to the gate. If that has left only gates, all
    /// allocations are recorded from here on.
    pub(crate) fn on_move(&mut self, now: Usage, watching: Watching) -> Vec<Decision> {
        if watching == Watching::ThroughGates {
            // What the direct probes have cost says nothing of the gates.
            (self.window, self.last) = (Window::new(now), now);
            return Vec::from_iter(
                self.bursts.take().map(|_| Decision::Enter(Phase::Record, None)),
            );
        }
        self.moves.put_off(now.at);
        self.on_usage(now, watching)
    }

    /// Tunes the sampling by how it went. This is for whole seconds only: the moment between two
    /// queries says little, and asking must not change what is measured.
    pub(crate) fn on_second(&mut self, count: SampleCount, capacity: BlockCapacity) {
        let share = SAMPLING_SHARE.min(self.budget.0 / 5.0) * self.last.cores;
        self.sampling.retune(count, capacity, share);
    }

    /// The orders for a trace that holds this many blocks.
    pub(crate) fn orders(&self, blocks: u64) -> Orders {
        let [gate, mapping_interval, cpu, timers] =
            self.throttles.each_ref().map(|(it, _)| it.level());
        Orders {
            heap: self.sampling.orders(blocks, gate),
            mapping_interval,
            cpu_stride: (timers == 0).then_some(cpu.max(1)),
        }
    }
}

fn first_time(was_told: &mut bool, overrun: Overrun) -> Option<Overrun> {
    (!std::mem::replace(was_told, true)).then_some(overrun)
}
