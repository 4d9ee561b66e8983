//! Checks what a trace has seen against what the kernel charges, so that an allocator which nothing else
//! gives away still shows as a gap. This is done here, since only names tell which mappings are the
//! program's own.

use memtrace_profile::trace::{Flows, Loss};

use crate::model::{Extras, Notice, Surveyed};
use crate::target::huge_page_bytes;

/// Stacks, static data and an allocator's own tables grow by up to this much unseen.
const SLACK_BYTES: u64 = 16 << 20;
/// An allocator may round a small block up by this much, or put as large a header on it.
const BYTES_PER_BLOCK: u64 = 16;
/// An estimate from a handful of samples may lack this many intervals.
const MISSED_INTERVALS: u64 = 8;

#[derive(Default)]
pub(super) struct Coverage {
    /// The flows of the whole trace so far.
    flows: Flows,
    /// The growth at the last tick.
    growth: u64,
    /// Whether the memory has ever grown by a huge page's worth in one tick. Touching one byte can do that.
    has_leapt: bool,
    /// The first growth that the trace could not explain, and how much it had seen then.
    gap: Option<(u64, u64)>,
}

impl Coverage {
    /// Says so if the growth has been well beyond what was seen, and no survey has explained that since.
    pub(super) fn notice(&self) -> Option<Notice> {
        self.gap.map(|(growth, seen)| Notice::UnexplainedGrowth { growth, seen })
    }

    /// Takes in a tick, and returns whether that has opened a gap.
    pub(super) fn check(&mut self, tick: &Flows, extras: Extras) -> bool {
        self.flows.add(tick);
        let (flows, growth) = (&self.flows, extras.anonymous_growth);
        self.has_leapt |= growth.saturating_sub(self.growth) >= huge_page_bytes();
        self.growth = growth;
        // Reports say already that these leave memory out.
        let lost = flows.losses.get(Loss::Allocations) + flows.losses.get(Loss::MappingCalls);
        if flows.skipped_ms > 0 || lost > 0 {
            return false;
        }
        // Peaks count, because an allocator keeps what is freed. It may waste as much again.
        let sum = |parts: &[u64]| parts.iter().copied().fold(0, u64::saturating_add);
        let heaps = sum(&[flows.peak_heap_bytes, extras.managed_growth]);
        let used = sum(&[heaps, flows.peak_heap_objects.saturating_mul(BYTES_PER_BLOCK)]);
        let doubt = (flows.sample_interval + flows.mapping_interval) * MISSED_INTERVALS;
        let slack = SLACK_BYTES + if self.has_leapt { huge_page_bytes() } else { 0 };
        let explained = sum(&[used, used, flows.peak_mapped_bytes, doubt, slack]);
        let seen = sum(&[heaps, flows.peak_mapped_bytes]);
        // The last census is some seconds old, so the growth since is taken to be of the same kind.
        let Surveyed { growth: surveyed, elsewhere } = extras.surveyed;
        let share =
            if surveyed >= SLACK_BYTES / 2 { elsewhere as f64 / surveyed as f64 } else { 0.0 };
        let is_gap = |growth: u64| growth as f64 * (1.0 - share) > explained as f64;
        self.gap.take_if(|&mut (then, _)| surveyed >= then / 2 && !is_gap(then));
        let is_new = self.gap.is_none() && is_gap(growth);
        self.gap = self.gap.or(is_new.then_some((growth, seen)));
        is_new
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether growth of 100 MiB is a gap, if it comes in steps that are smaller than any huge page.
    fn grow(coverage: &mut Coverage, managed_growth: u64) -> bool {
        let grown =
            |mib: u64| Extras { anonymous_growth: mib << 20, managed_growth, ..Extras::default() };
        (0..=100).any(|mib| coverage.check(&Flows::default(), grown(mib)))
    }

    #[test]
    fn only_growth_that_nothing_accounts_for_is_a_gap() {
        let none = Flows::default;
        for (seen, managed_growth, is_gap) in [
            (none(), 0, true),
            (Flows { peak_heap_bytes: 10 << 20, ..none() }, 0, true),
            (Flows { peak_heap_bytes: 60 << 20, ..none() }, 0, false),
            (Flows { peak_heap_bytes: 3 << 20, peak_heap_objects: 3 << 20, ..none() }, 0, false),
            (Flows { peak_mapped_bytes: 90 << 20, ..none() }, 0, false),
            (Flows { sample_interval: 1 << 30, ..none() }, 0, false),
            (Flows { skipped_ms: 1, ..none() }, 0, false),
            (none(), 80 << 20, false),
        ] {
            let mut coverage = Coverage::default();
            assert!(!coverage.check(&seen, Extras::default()));
            assert_eq!(grow(&mut coverage, managed_growth), is_gap, "{seen:?}");
        }
    }

    #[test]
    fn one_huge_page_is_no_gap() {
        let (mut coverage, most) = (Coverage::default(), SLACK_BYTES + huge_page_bytes());
        for (anonymous_growth, is_gap) in [(most, false), (most + 1, true)] {
            let grown = Extras { anonymous_growth, ..Extras::default() };
            assert_eq!(coverage.check(&Flows::default(), grown), is_gap);
        }
    }

    #[test]
    fn a_gap_closes_when_a_census_finds_the_growth_free_and_stays_when_it_does_not() {
        for (elsewhere, stays) in [(95 << 20, false), (5 << 20, true)] {
            let (mut coverage, none) = (Coverage::default(), Flows::default());
            let grown = Extras { anonymous_growth: 100 << 20, ..Extras::default() };
            assert!(grow(&mut coverage, 0));
            coverage.check(
                &none,
                Extras { surveyed: Surveyed { growth: 100 << 20, elsewhere }, ..grown },
            );
            assert_eq!(coverage.notice().is_some(), stays);
        }
    }
}
