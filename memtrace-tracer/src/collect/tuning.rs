//! Sets the sampling interval. `--sample auto` holds stack walking to about 1% of a core, and samples no more than it must.
//!
//! Samples are paid for from a bucket that refills at that rate. The kernel, or the gate, doubles the
//! interval as soon as its credit runs out; lowering it again is decided here.

use std::time::Duration;

use memtrace_common::sampling::{
    EXACT_ALLOCATIONS, MAX_INTERVAL, MIN_INTERVAL, floor_for_occupancy,
};
use memtrace_common::trace::TraceState;
use memtrace_gate::layout::CAPACITY;

use crate::gate::Gate;
use crate::options::Sampling;

const SHARE_OF_A_CORE: f64 = 0.01;
const FULL: f64 = EXACT_ALLOCATIONS as f64;

/// In the table of blocks that all traces share.
#[derive(Clone, Copy)]
pub(super) struct Room {
    pub(super) spare: u64,
    /// The most that one trace may hold, if there are or may be others.
    pub(super) share: Option<u64>,
}

pub(super) struct Steering {
    /// `None` for a fixed interval.
    tuner: Option<Tuner>,
    setting: Setting,
    quota: u64,
    pub(super) room: Room,
    /// A gate that has gone over the budget samples no closer than this.
    least_interval: u64,
    /// What the gates were last told.
    pub(super) gate_interval: u64,
}

impl Steering {
    pub(super) fn new(sampling: Sampling, quota: u64) -> Self {
        let (tuner, interval, credit) = match sampling {
            Sampling::Auto => (Some(Tuner::new()), 0, EXACT_ALLOCATIONS),
            Sampling::Exact => (None, 0, i64::MAX as u64),
            Sampling::Every(bytes) => (None, bytes, i64::MAX as u64),
        };
        Self {
            tuner,
            setting: Setting { interval, credit },
            quota,
            room: Room { spare: quota, share: None },
            least_interval: 0,
            gate_interval: 0,
        }
    }

    pub(super) fn retune(&mut self, interval: u64, samples: u64, spent_ns: u64, elapsed: Duration) {
        if let Some(tuner) = &mut self.tuner {
            self.setting = tuner.retune(interval, samples, spent_ns, elapsed);
        }
    }

    /// Returns whether this is the first time.
    pub(super) fn back_off(&mut self) -> bool {
        std::mem::replace(
            &mut self.least_interval,
            (self.gate_interval * 4).clamp(4096, MAX_INTERVAL),
        ) == 0
    }

    pub(super) fn apply<'a>(&mut self, state: &TraceState, gates: impl Iterator<Item = &'a Gate>) {
        let Setting { mut interval, mut credit } = self.setting;
        state.adaptive.set(self.tuner.is_some().into());
        let blocks = state.blocks.get();
        // As the shared table fills, the traces that hold the most thin their samples first.
        let quota = self.quota.min(match self.room {
            Room { spare, share: Some(share) } => share.min(blocks + (spare / 2).max(1000)),
            Room { spare, .. } if self.tuner.is_some() => blocks + spare.max(1000),
            Room { .. } => u64::MAX,
        });
        state.quota.set(quota);
        state.interval.set(interval);
        state.credit.set(credit);
        // A gate cannot see how full its set is. It is given no more credit than there is room.
        let room = quota.min(CAPACITY);
        if self.tuner.is_some() {
            interval = interval.max(floor_for_occupancy(blocks, room));
            credit = credit.min((room / 2).saturating_sub(blocks).max(room / 56));
        }
        self.gate_interval = 0;
        for gate in gates {
            self.gate_interval = interval.max(self.least_interval);
            // It fails only once the process has gone.
            let _ = gate.steer(self.gate_interval, credit, (room / 128).clamp(1, 128));
        }
    }
}

struct Tuner {
    /// In samples. Negative after a burst that the kernel had to throttle.
    bucket: f64,
    ns_per_sample: f64,
}

#[derive(Clone, Copy)]
struct Setting {
    interval: u64,
    credit: u64,
}

impl Tuner {
    fn new() -> Self {
        Self { bucket: FULL, ns_per_sample: 5000.0 }
    }

    /// The next setting, given that `samples` took `busy_ns` in the time `elapsed`.
    fn retune(&mut self, interval: u64, samples: u64, busy_ns: u64, elapsed: Duration) -> Setting {
        if samples >= 100 {
            self.ns_per_sample = (busy_ns as f64 / samples as f64).max(500.0);
        }
        let per_second = SHARE_OF_A_CORE * 1e9 / self.ns_per_sample;
        let allowance = per_second * elapsed.as_secs_f64();
        self.bucket = (self.bucket + allowance - samples as f64).clamp(-FULL, FULL);
        // The number of samples is about inversely proportional to the interval.
        let lower = interval as f64 * (samples as f64 / allowance).max(1.0 / 64.0);
        let interval = match lower as u64 {
            lower if lower >= interval || self.bucket < 0.0 => interval,
            ..MIN_INTERVAL => 0,
            lower => lower,
        };
        Setting { interval, credit: (self.bucket.max(0.0) + per_second) as u64 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plays the kernel's part for a second of 100-byte allocations. Returns the samples taken.
    fn second(tuner: &mut Tuner, setting: &mut Setting, allocations: u64) -> u64 {
        let (mut bytes, mut samples) = (allocations * 100, 0);
        while let Some(left) = bytes.checked_sub(setting.interval.max(100)) {
            (bytes, samples, setting.credit) = (left, samples + 1, setting.credit - 1);
            if setting.credit == 0 {
                *setting =
                    Setting { interval: (setting.interval * 2).max(MIN_INTERVAL), credit: 128 };
            }
        }
        *setting = tuner.retune(setting.interval, samples, samples * 5000, Duration::from_secs(1));
        samples
    }

    #[test]
    fn a_busy_program_costs_about_a_percent_and_a_quiet_one_is_exact() {
        let (mut tuner, mut setting) =
            (Tuner::new(), Setting { interval: 0, credit: EXACT_ALLOCATIONS });
        assert!((0..100).all(|_| second(&mut tuner, &mut setting, 1500) == 1500));
        let busy: Vec<u64> =
            (0..100).map(|_| second(&mut tuner, &mut setting, 1_000_000)).collect();
        let per_second = busy[10..].iter().sum::<u64>() / 90;
        assert!((1200..=2200).contains(&per_second), "{per_second} samples a second");
        (0..20).for_each(|_| _ = second(&mut tuner, &mut setting, 500));
        assert_eq!(setting.interval, 0);
    }
}
