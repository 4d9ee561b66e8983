//! Holds the cost of direct probes to the budget by watching in bursts.
//!
//! A burst records allocations, and then watches only frees, for longer. What is left has outlived
//! the burst. Then all probes stay off until the average cost is inside the budget again.

use std::time::{Duration, Instant};

use super::usage::{Usage, WINDOW};
use crate::model::Budget;

/// The first tail is short, so that all probes are off within two seconds of the load's coming.
const FIRST_TAIL: Duration = Duration::from_millis(700);
const MIN_TAIL: Duration = Duration::from_millis(1200);
const MAX_TAIL: Duration = Duration::from_secs(5);
/// A tail goes on until no recorded block has been freed for this long.
const STILLNESS: Duration = Duration::from_millis(450);
/// Direct probes that take less than this share of the budget are not to blame for an overrun.
pub(super) const HEAP_SHARE: f64 = 0.4;
/// Probes cost a little more than is counted while they go on and come off.
const MARGIN: f64 = 0.8;

/// Which of the direct probes are on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    /// All probes are on. A trace that is inside its budget stays in this phase.
    Record,
    /// Only the probes that see a block end are on.
    Tail,
    /// No probe is on.
    Rest,
}

pub(super) struct Bursts {
    phase: Phase,
    phase_start: Instant,
    /// The reading at which the present burst began to record.
    burst_start: Usage,
    /// The overhead of the last whole burst, with its rest.
    overhead: f64,
    blocks: u64,
    last_free: Instant,
    longest_tail: Duration,
}

impl Bursts {
    /// Begins with the tail of a burst that has recorded from `since` until `now`, at this overhead.
    pub(super) fn new(since: Usage, now: Usage, overhead: f64) -> Self {
        Self {
            phase: Phase::Tail,
            phase_start: now.at,
            burst_start: since,
            overhead,
            blocks: now.blocks,
            last_free: now.at,
            longest_tail: FIRST_TAIL,
        }
    }

    pub(super) fn phase(&self) -> Phase {
        self.phase
    }

    pub(super) fn overhead(&self) -> f64 {
        self.overhead
    }

    /// Moves to the phase that should hold from now on. If a burst has recorded for a whole second
    /// at little cost, the load has passed, and this returns the reading at which that burst began.
    pub(super) fn step(&mut self, now: Usage, Budget(budget): Budget) -> Option<Usage> {
        if now.blocks < std::mem::replace(&mut self.blocks, now.blocks) {
            self.last_free = now.at;
        }
        let (age, is_still) = (now.at - self.phase_start, now.at - self.last_free >= STILLNESS);
        let burst = now.since(&self.burst_start, Duration::from_millis(1));
        let of_burst = burst.overhead();
        self.phase = match self.phase {
            Phase::Record if burst.share(burst.costs.heap) > budget * HEAP_SHARE => Phase::Tail,
            Phase::Record if age >= WINDOW => return Some(self.burst_start),
            Phase::Tail if age >= self.longest_tail || age >= MIN_TAIL && is_still => Phase::Rest,
            Phase::Rest if of_burst <= budget * MARGIN => {
                (self.overhead, self.burst_start, self.longest_tail) = (of_burst, now, MAX_TAIL);
                Phase::Record
            }
            Phase::Record | Phase::Tail | Phase::Rest => return None,
        };
        self.phase_start = now.at;
        None
    }
}
