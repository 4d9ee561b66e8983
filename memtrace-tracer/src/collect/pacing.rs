//! Measures what tracing costs a process, and holds that to the budget by watching in bursts.
//!
//! A burst records allocations, and then watches only frees, for longer. What is left has outlived
//! the burst. Then all probes stay off until the average cost is inside the budget again.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// How often [`Pacer::step`] is to be called.
pub(super) const STEP: Duration = Duration::from_millis(250);
/// The cost of continuous tracing is judged over this long.
const WINDOW: Duration = Duration::from_secs(1);
/// The first tail is short, so that all probes are off within two seconds of the load's coming.
const FIRST_TAIL: Duration = Duration::from_millis(700);
const MIN_TAIL: Duration = Duration::from_millis(1200);
const MAX_TAIL: Duration = Duration::from_secs(5);
/// A tail goes on until no recorded block has been freed for this long.
const STILLNESS: Duration = Duration::from_millis(450);
/// Probes cost a little more than is counted while they go on and come off.
const MARGIN: f64 = 0.8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Continuous,
    Record,
    Tail,
    Rest,
}

impl Phase {
    pub(super) fn records(self) -> bool {
        matches!(self, Self::Continuous | Self::Record)
    }
}

/// Running totals, at one moment.
#[derive(Clone, Copy, Debug)]
pub(super) struct Usage {
    pub(super) at: Instant,
    /// The process's, with what tracing added.
    pub(super) cpu: Duration,
    pub(super) added: Duration,
    pub(super) hits: u64,
    pub(super) blocks: u64,
}

impl Usage {
    /// The CPU time added since `earlier`, as a share of the process's own, or of one core if it
    /// used less. A time shorter than `least` counts as that long.
    fn overhead(&self, earlier: &Self, least: Duration) -> f64 {
        let added = self.added.saturating_sub(earlier.added);
        let own = self.cpu.saturating_sub(earlier.cpu + added);
        added.div_duration_f64(own.max(self.at - earlier.at).max(least))
    }
}

pub(super) struct Pacer {
    pub(super) phase: Phase,
    /// Over the last second, or the last burst with its rest.
    pub(super) overhead: f64,
    pub(super) hits_per_second: f64,
    /// The steps of the last second.
    recent: VecDeque<Usage>,
    burst_start: Usage,
    phase_start: Instant,
    last_free: Instant,
    longest_tail: Duration,
}

impl Pacer {
    pub(super) fn new(now: Usage) -> Self {
        Self {
            phase: Phase::Continuous,
            overhead: 0.0,
            hits_per_second: 0.0,
            recent: [now].into(),
            burst_start: now,
            phase_start: now.at,
            last_free: now.at,
            longest_tail: FIRST_TAIL,
        }
    }

    /// One that costs next to nothing can do with every other step.
    pub(super) fn is_due(&self, budget: f64) -> bool {
        let is_calm = self.phase == Phase::Continuous && self.overhead < budget.min(1.0) / 20.0;
        !is_calm || self.recent.back().is_none_or(|last| last.at.elapsed() > STEP * 3 / 2)
    }

    /// Moves to the phase that should hold from now on.
    pub(super) fn step(&mut self, now: Usage, budget: f64) {
        if self.recent.back().is_some_and(|last| now.blocks < last.blocks) {
            self.last_free = now.at;
        }
        while self.recent.get(1).is_some_and(|second| now.at - second.at >= WINDOW) {
            self.recent.pop_front();
        }
        self.recent.push_back(now);
        let (oldest, age) = (self.recent[0], now.at - self.phase_start);
        let of_burst = now.overhead(&self.burst_start, Duration::from_millis(1));
        let next = match self.phase {
            Phase::Continuous => {
                self.overhead = now.overhead(&oldest, WINDOW);
                self.hits_per_second = (now.hits - oldest.hits) as f64
                    / (now.at - oldest.at).max(WINDOW).as_secs_f64();
                (self.burst_start, self.longest_tail) = (oldest, FIRST_TAIL);
                if self.overhead > budget { Phase::Tail } else { Phase::Continuous }
            }
            Phase::Record if of_burst > budget / 2.0 => Phase::Tail,
            Phase::Record if age >= WINDOW => Phase::Continuous,
            Phase::Tail
                if age >= self.longest_tail
                    || age >= MIN_TAIL && now.at - self.last_free >= STILLNESS =>
            {
                Phase::Rest
            }
            Phase::Rest if of_burst <= budget * MARGIN => {
                (self.overhead, self.burst_start, self.longest_tail) = (of_burst, now, MAX_TAIL);
                Phase::Record
            }
            same => same,
        };
        if next != self.phase {
            (self.phase, self.phase_start) = (next, now.at);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs for some steps, in which each kind of probe costs this share of a core while it is on.
    fn run(pacer: &mut Pacer, now: &mut Usage, steps: u32, cost: f64) -> Vec<Phase> {
        let step = |_| {
            let kinds =
                f64::from(u8::from(pacer.phase.records()) + u8::from(pacer.phase != Phase::Rest));
            *now = Usage {
                at: now.at + STEP,
                cpu: now.cpu + STEP,
                added: now.added + STEP.mul_f64(cost * kinds),
                ..*now
            };
            pacer.step(*now, 0.25);
            pacer.phase
        };
        (0..steps).map(step).collect()
    }

    fn start() -> (Pacer, Usage) {
        let now = Usage {
            at: Instant::now(),
            cpu: Duration::ZERO,
            added: Duration::ZERO,
            hits: 0,
            blocks: 0,
        };
        (Pacer::new(now), now)
    }

    #[test]
    fn over_budget_all_probes_are_off_within_two_seconds() {
        for cost in [0.13, 0.45] {
            let (mut pacer, mut now) = start();
            assert!(
                run(&mut pacer, &mut now, 41, 0.1).iter().all(|&phase| phase == Phase::Continuous)
            );
            assert!(run(&mut pacer, &mut now, 8, cost).contains(&Phase::Rest), "{cost}");
        }
    }

    #[test]
    fn bursts_average_inside_the_budget_and_end_with_the_load() {
        let (mut pacer, mut now) = start();
        let (before, phases) = (now, run(&mut pacer, &mut now, 400, 0.45));
        assert!((0.15..0.25).contains(&now.overhead(&before, WINDOW)));
        let count = |wanted| phases.iter().filter(|&&phase| phase == wanted).count();
        assert!(count(Phase::Record) > 10 && count(Phase::Tail) > 4 * count(Phase::Record));
        assert_eq!(run(&mut pacer, &mut now, 40, 0.01).last(), Some(&Phase::Continuous));
    }
}
