//! How much of a heap's growth is memory that the program has freed.

use crate::survey::{Kind, Part};

/// The share of the growth that is free, by the heap's `censuses`, oldest first.
///
/// One census may come just after a batch has been freed, and before the allocator has reused or returned it.
/// So the census before the last must agree, provided that it has seen at least half as much growth.
pub(super) fn of<'a>(mut censuses: impl DoubleEndedIterator<Item = &'a Part>) -> f64 {
    let (Some(first), Some(last)) = (censuses.next(), censuses.next_back()) else { return 0.0 };
    let last = Rise::between(first, last);
    let earlier = censuses.next_back().map(|census| Rise::between(first, census));
    let witness = earlier.filter(|earlier| earlier.all >= last.all / 2.0);
    witness.map_or(last.share(), |witness| witness.share().min(last.share()))
}

/// The bytes by which a heap has grown between two censuses.
struct Rise {
    free: f64,
    all: f64,
}

impl Rise {
    fn between(earlier: &Part, later: &Part) -> Self {
        let [used, free] = [Kind::MallocInUse, Kind::MallocFree].map(|kind| {
            let bytes = |heap: &Part| heap.part(kind).map_or(0, Part::held_bytes);
            bytes(later).saturating_sub(bytes(earlier)) as f64
        });
        Self { free, all: used + free }
    }

    fn share(&self) -> f64 {
        self.free / self.all.max(1.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn share(censuses: &[(u64, u64)]) -> f64 {
        let heap = |&(used, free)| {
            let parts = [(Kind::MallocInUse, used), (Kind::MallocFree, free)];
            Part::sum(
                Kind::Malloc,
                "",
                parts.map(|(kind, bytes)| Part::new(kind, "", bytes)).into(),
            )
        };
        of(Vec::from_iter(censuses.iter().map(heap)).iter())
    }

    #[test]
    fn free_memory_that_lasts_has_its_share() {
        assert_eq!(share(&[(500, 0), (600, 300)]), 0.75);
        assert_eq!(share(&[(500, 0), (600, 300), (700, 600)]), 0.75);
        assert_eq!(share(&[(500, 0), (500, 0)]), 0.0);
    }

    #[test]
    fn a_census_from_before_the_growth_has_no_say() {
        assert_eq!(share(&[(500, 0), (510, 0), (700, 600)]), 0.75);
    }

    #[test]
    fn a_batch_that_has_only_just_been_freed_has_no_share() {
        assert_eq!(share(&[(675, 0), (1699, 0), (348, 695)]), 0.0);
    }
}
