//! What a dump says of one stack, and how sampled figures become estimates.

use std::ops::AddAssign;

use memtrace_profile::profile::Metric;

/// A number of blocks and their total size, as a line of a dump gives them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Count {
    pub(crate) objects: u64,
    pub(crate) bytes: u64,
}

/// One figure for each metric. They keep their fractions until a report sums them, because tcmalloc
/// writes a line for each sample, and rounding each line would bias the sum.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Figures([f64; Metric::ALL.len()]);

impl Figures {
    /// Estimates all blocks from those that were sampled, on average once in `interval` bytes.
    /// An interval of 0 means that every block was counted.
    ///
    /// Like jeprof and pprof, this takes each block of a line to have that line's mean size.
    pub(crate) fn scaled(held: Count, allocated: Count, interval: u64) -> Self {
        let mut figures = Self::default();
        for (count, objects, bytes) in [
            (held, Metric::InuseObjects, Metric::InuseSpace),
            (allocated, Metric::AllocObjects, Metric::AllocSpace),
        ] {
            let is_sampled = interval > 0 && count.objects > 0 && count.bytes > 0;
            let size = count.bytes as f64 / count.objects as f64;
            let chance = if is_sampled { chance_of_sampling(size, interval) } else { 1.0 };
            figures.set(objects, count.objects as f64 / chance);
            figures.set(bytes, count.bytes as f64 / chance);
        }
        figures
    }

    pub(crate) fn get(&self, metric: Metric) -> f64 {
        self.0[metric as usize]
    }

    pub(crate) fn set(&mut self, metric: Metric, value: f64) {
        self.0[metric as usize] = value;
    }

    pub(crate) fn largest(&self) -> f64 {
        self.0.into_iter().fold(0.0, f64::max)
    }

    /// The variance of an estimate of bytes that came from samples `interval` apart.
    pub(crate) fn variance(&self, metric: Metric, interval: u64) -> f64 {
        let objects = match metric {
            Metric::InuseSpace => self.get(Metric::InuseObjects),
            Metric::AllocSpace => self.get(Metric::AllocObjects),
            Metric::MappedSpace => 0.0,
            Metric::InuseObjects | Metric::AllocObjects | Metric::Cpu => return 0.0,
        };
        let bytes = self.get(metric);
        if interval == 0 || bytes == 0.0 {
            return 0.0;
        }
        // The smallest blocks vary most, so they are assumed where the number of blocks is unknown.
        let size = if objects > 0.0 { bytes / objects } else { 1.0 };
        bytes * size * (1.0 / chance_of_sampling(size, interval) - 1.0)
    }
}

impl AddAssign for Figures {
    fn add_assign(&mut self, other: Self) {
        self.0.iter_mut().zip(other.0).for_each(|(sum, more)| *sum += more);
    }
}

/// The allocators draw their samples as a Poisson process over the bytes that are allocated.
fn chance_of_sampling(size: f64, interval: u64) -> f64 {
    -(-size / interval as f64).exp_m1()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_counts_as_many_times_as_it_was_unlikely_to_be_sampled() {
        for (bytes, interval, estimate) in
            [(1000, 1000, 1582), (64, 1 << 19, 524_320), (1 << 30, 1 << 19, 1 << 30), (64, 0, 64)]
        {
            let figures = Figures::scaled(Count { objects: 1, bytes }, Count::default(), interval);
            assert_eq!(figures.get(Metric::InuseSpace).round() as u64, estimate);
            assert_eq!(figures.get(Metric::AllocSpace), 0.0);
        }
    }

    #[test]
    fn a_hundred_samples_of_small_blocks_are_uncertain_by_a_tenth() {
        let held = Count { objects: 100, bytes: 6400 };
        let figures = Figures::scaled(held, Count::default(), 1 << 19);
        let deviation = figures.variance(Metric::InuseSpace, 1 << 19).sqrt();
        assert!((deviation / figures.get(Metric::InuseSpace) - 0.1).abs() < 0.001);
    }
}
