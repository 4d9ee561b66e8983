//! Sets the sampling interval. `--sample auto` holds stack walking to about 1% of the CPU time that
//! the process can get, and thins the samples no more than it must. Behind a gate, where the samples are
//! most of the cost, a process that cannot be traced exactly gets only as much of that as its growth needs.
//!
//! Samples are paid for from a bucket that refills at that rate. The kernel, or the gate, doubles the
//! interval as soon as its credit runs out; lowering it again is decided here.

use std::time::Duration;

use memtrace_common::sampling::{
    EXACT_ALLOCATIONS, MAX_INTERVAL, MIN_INTERVAL, floor_for_occupancy,
};
use memtrace_gate::layout::CAPACITY;

use super::trend::Trend;
use crate::model::Sampling;

/// So many samples a second are always affordable, and are enough to learn what one costs.
const MIN_PER_SECOND: f64 = 20.0;
const FULL: f64 = EXACT_ALLOCATIONS as f64;
/// A gate takes between one in the first and one in the second number of the samples that it could afford.
const THRIFT: [f64; 2] = [2.0, 5.0];
/// Within those bounds, it aims to have so many a second fall on the process's growth.
const SAMPLES_OF_GROWTH: f64 = 4.0;

/// The room in the table of blocks, which all traces share.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BlockCapacity {
    /// The number of entries that are not in use.
    pub(crate) spare: u64,
    /// The most that one trace may hold, if there are or may be others.
    pub(crate) share: Option<u64>,
}

/// How sampling went since it was last tuned.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SampleCount {
    /// The interval as it stands now, which the kernel or the gate may have raised.
    pub(crate) interval: u64,
    pub(crate) samples: u64,
    /// The CPU time that those samples took.
    pub(crate) spent_ns: u64,
    pub(crate) elapsed: Duration,
    /// The memory that the process holds now, by the kernel's count.
    pub(crate) held_bytes: u64,
    /// Whether every allocator has a gate.
    pub(crate) is_gated: bool,
}

/// What the kernel and the gates are to be told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SamplingOrders {
    /// Whether the kernel may raise the interval by itself.
    pub(crate) is_adaptive: bool,
    /// The most blocks that the trace may hold.
    pub(crate) quota: u64,
    pub(crate) direct: Setting,
    pub(crate) gate: Setting,
    /// The credit that a gate gives itself after each doubling of its interval.
    pub(crate) gate_refill: u64,
}

pub(super) struct SamplingControl {
    /// There is no tuner under a fixed interval.
    tuner: Option<Tuner>,
    setting: Setting,
    max_blocks: u64,
    capacity: BlockCapacity,
}

impl SamplingControl {
    pub(super) fn new(sampling: Sampling, max_blocks: u64) -> Self {
        let (tuner, interval, credit) = match sampling {
            Sampling::Auto => (Some(Tuner::new()), 0, EXACT_ALLOCATIONS),
            Sampling::Exact => (None, 0, i64::MAX as u64),
            Sampling::Every(bytes) => (None, bytes, i64::MAX as u64),
        };
        Self {
            tuner,
            setting: Setting { interval, credit },
            max_blocks,
            capacity: BlockCapacity { spare: max_blocks, share: None },
        }
    }

    /// Samples may take the `share` of a core.
    pub(super) fn retune(&mut self, count: SampleCount, capacity: BlockCapacity, share: f64) {
        self.capacity = capacity;
        if let Some(tuner) = &mut self.tuner {
            self.setting = tuner.retune(count, share);
        }
    }

    /// The orders for a trace that holds this many blocks, and whose gates may sample no closer than
    /// `least_gate_interval`.
    pub(super) fn orders(&self, blocks: u64, least_gate_interval: u64) -> SamplingOrders {
        let (is_adaptive, BlockCapacity { spare, share }) = (self.tuner.is_some(), self.capacity);
        // As the shared table fills, the traces that hold the most thin their samples first.
        let quota = self.max_blocks.min(match share {
            Some(share) => share.min(blocks + (spare / 2).max(1000)),
            None if is_adaptive => blocks + spare.max(1000),
            None => u64::MAX,
        });
        // A gate cannot see how full its set is, so it is given no more credit than there is room.
        let (mut gate, room) = (self.setting, quota.min(CAPACITY));
        if is_adaptive {
            gate.interval = gate.interval.max(floor_for_occupancy(blocks, room));
            gate.credit = gate.credit.min((room / 2).saturating_sub(blocks).max(room / 56));
        }
        gate.interval = gate.interval.max(least_gate_interval);
        let gate_refill = (room / 128).clamp(1, 128);
        SamplingOrders { is_adaptive, quota, direct: self.setting, gate, gate_refill }
    }
}

struct Tuner {
    /// The samples that have been saved up. This is negative after a burst that the kernel had to throttle.
    bucket: f64,
    ns_per_sample: f64,
    trend: Trend,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Setting {
    /// The mean number of bytes between samples; 0 records everything.
    pub(crate) interval: u64,
    /// How many samples may be taken before the interval doubles.
    pub(crate) credit: u64,
}

impl Tuner {
    fn new() -> Self {
        Self { bucket: FULL, ns_per_sample: 5000.0, trend: Trend::default() }
    }

    fn retune(&mut self, count: SampleCount, share: f64) -> Setting {
        let SampleCount { interval, samples, spent_ns, elapsed, held_bytes, is_gated } = count;
        if samples >= 10 {
            self.ns_per_sample = (spent_ns as f64 / samples as f64).max(500.0);
        }
        let per_second = (share * 1e9 / self.ns_per_sample).max(MIN_PER_SECOND);
        let allowance = per_second * elapsed.as_secs_f64();
        self.bucket = (self.bucket + allowance - samples as f64).clamp(-FULL, FULL);
        // The number of samples is about inversely proportional to the interval. Any beyond the allowance were
        // taken before the interval was raised, and so do not show that it is still too short.
        let affordable = interval as f64 * (samples as f64 / allowance).clamp(1.0 / 64.0, 1.0);
        let growth = self.trend.follow(held_bytes, elapsed);
        let needed = growth.map_or(f64::INFINITY, |growth| growth / SAMPLES_OF_GROWTH);
        let wanted = match affordable as u64 {
            ..MIN_INTERVAL => 0,
            _ if is_gated => (needed.clamp(THRIFT[0] * affordable, THRIFT[1] * affordable) as u64)
                .min(MAX_INTERVAL),
            affordable => affordable,
        };
        // A gate repays a debt by its thrift, and direct probes by keeping the interval that the burst has left.
        let interval = if self.bucket < 0.0 && !is_gated { interval } else { wanted };
        // What a gate has saved by its thrift is not for the next burst to spend, unless that could stay exact.
        let savings = if is_gated && interval > 0 { 0.0 } else { self.bucket.max(0.0) };
        Setting { interval, credit: (savings + per_second) as u64 }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Plays the kernel's part for a second of 100-byte allocations. Returns the samples taken.
    fn second(tuner: &mut Tuner, setting: &mut Setting, allocations: u64) -> u64 {
        second_holding(tuner, setting, allocations, None)
    }

    /// The same for a process that has a gate if it is known to hold so many bytes.
    fn second_holding(
        tuner: &mut Tuner,
        setting: &mut Setting,
        allocations: u64,
        held: Option<u64>,
    ) -> u64 {
        let (mut bytes, mut samples) = (allocations * 100, 0);
        while let Some(left) = bytes.checked_sub(setting.interval.max(100)) {
            (bytes, samples, setting.credit) = (left, samples + 1, setting.credit - 1);
            if setting.credit == 0 {
                *setting =
                    Setting { interval: (setting.interval * 2).max(MIN_INTERVAL), credit: 128 };
            }
        }
        let (interval, elapsed) = (setting.interval, Duration::from_secs(1));
        let (spent_ns, held_bytes, is_gated) = (samples * 5000, held.unwrap_or(0), held.is_some());
        *setting = tuner.retune(
            SampleCount { interval, samples, spent_ns, elapsed, held_bytes, is_gated },
            0.01,
        );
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

    #[test]
    fn a_gate_takes_the_most_samples_of_a_process_that_grows_slowly() {
        for (growth, expected) in [(0, 400), (1000, 1000), (800_000, 500), (50_000_000, 400)] {
            let (mut tuner, mut setting) =
                (Tuner::new(), Setting { interval: 0, credit: EXACT_ALLOCATIONS });
            let mut run = |second: u64, allocations| {
                second_holding(&mut tuner, &mut setting, allocations, Some(second * growth))
            };
            let samples: Vec<u64> = (0..30).map(|second| run(second, 1_000_000)).collect();
            let is_steady = samples[10..].iter().all(|it| it.abs_diff(expected) <= expected / 50);
            assert!(is_steady, "{growth} B/s: {samples:?}");
            (30..50).for_each(|second| _ = run(second, 300));
            assert_eq!(setting.interval, 0);
        }
    }

    /// A gate gets its credit anew with each throttling, so its first second can take several times what was saved.
    #[test]
    fn a_gate_that_has_overspent_is_soon_back_at_its_usual_rate() {
        let mut tuner = Tuner::new();
        let (samples, elapsed) = (3 * EXACT_ALLOCATIONS, Duration::from_secs(1));
        let (interval, spent_ns, held_bytes) = (4 << 20, samples * 5000, 0);
        let first =
            SampleCount { interval, samples, spent_ns, elapsed, held_bytes, is_gated: true };
        let mut setting = tuner.retune(first, 0.01);
        assert!(setting.interval <= 5 * interval, "{setting:?}");
        let samples: Vec<u64> =
            (0..4).map(|_| second_holding(&mut tuner, &mut setting, 1_000_000, Some(0))).collect();
        assert!(samples[3].abs_diff(400) <= 8, "{samples:?}");
    }

    #[test]
    fn a_trace_gets_half_of_the_spare_room_when_it_has_company() {
        let cases = [
            (Sampling::Exact, 10, BlockCapacity { spare: 0, share: None }, 500_000),
            (Sampling::Auto, 10, BlockCapacity { spare: 8000, share: None }, 8010),
            (Sampling::Exact, 10, BlockCapacity { spare: 8000, share: Some(90_000) }, 4010),
            (Sampling::Auto, 10, BlockCapacity { spare: 0, share: Some(90_000) }, 1010),
            (Sampling::Auto, 89_000, BlockCapacity { spare: 8000, share: Some(90_000) }, 90_000),
        ];
        for (sampling, blocks, capacity, quota) in cases {
            let control = SamplingControl { capacity, ..SamplingControl::new(sampling, 500_000) };
            assert_eq!(control.orders(blocks, 0).quota, quota, "{capacity:?}");
        }
    }

    proptest! {
        #[test]
        fn orders_stay_within_what_the_kernel_and_a_gate_can_take(
            max_blocks in 100..1_u64 << 26,
            blocks in 0..1_u64 << 26,
            is_gated: bool,
            seconds in prop::collection::vec((0..=MAX_INTERVAL, 0..1_u64 << 24, 0..=MAX_INTERVAL, any::<u64>()), 0..30),
        ) {
            let mut control = SamplingControl::new(Sampling::Auto, max_blocks);
            for (interval, samples, least, held_bytes) in seconds {
                let (spent_ns, elapsed) = (samples * 3000, Duration::from_secs(1));
                let count = SampleCount { interval, samples, spent_ns, elapsed, held_bytes, is_gated };
                control.retune(count, control.capacity, 0.01);
                let SamplingOrders { quota, direct, gate, gate_refill, .. } = control.orders(blocks, least);
                prop_assert!(quota <= max_blocks && (is_gated || direct.interval <= interval));
                prop_assert!((direct.interval..=MAX_INTERVAL).contains(&gate.interval));
                prop_assert!((1..=CAPACITY / 2).contains(&gate.credit) && gate_refill > 0);
            }
        }
    }
}
