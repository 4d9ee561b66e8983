//! Who owns which addresses of a process. The first to claim an address keeps it, so the surest
//! evidence is heard first.

use std::collections::BTreeMap;
use std::ops::Range;

use memtrace_profile::survey::Kind;

use super::pages::MAX_ADDRESS;
use crate::target::{Region, page_bytes};

/// Claims take memory, and a target could scatter its own without end.
const MAX_CLAIMS: usize = 1 << 19;
/// A claim takes time for each earlier one that it overlaps. An honest process has few such overlaps.
const MAX_OVERLAPS: usize = 8 * MAX_CLAIMS;

/// Something that owns memory. It becomes one part of the survey.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum Owner {
    Alone(Kind, String),
    /// One of several in a group, as the code cache is one of HotSpot's areas.
    Within(Kind, &'static str, String),
    /// The heap with this index among those that were found.
    Heap(usize),
    /// What the allocator of that heap keeps for its own bookkeeping.
    HeapTables(usize),
    /// The shared file with this index among those of the process.
    Shared(usize),
}

impl Owner {
    pub(super) fn alone(kind: Kind, name: &str) -> Self {
        Self::Alone(kind, name.to_owned())
    }
}

pub(super) struct Claims<'a> {
    /// These ascend, and do not overlap.
    regions: &'a [Region],
    owners: Vec<Owner>,
    /// The end and the owner of each claim, by its start.
    taken: BTreeMap<u64, (u64, usize)>,
    overlaps: usize,
}

impl<'a> Claims<'a> {
    pub(super) fn new(regions: &'a [Region]) -> Self {
        Self { regions, owners: Vec::new(), taken: BTreeMap::new(), overlaps: 0 }
    }

    pub(super) fn regions(&self) -> &'a [Region] {
        self.regions
    }

    pub(super) fn region_at(&self, address: u64) -> Option<&'a Region> {
        let index = self.regions.partition_point(|region| region.range().end <= address);
        self.regions.get(index).filter(|region| region.range().contains(&address))
    }

    /// Whether `address` lies in private anonymous memory that can be written.
    pub(super) fn is_anonymous(&self, address: u64) -> bool {
        self.region_at(address).is_some_and(|it| it.is_anonymous() && it.mapping.is_writable)
    }

    /// The `brk` heap, which the kernel may list in several pieces.
    pub(super) fn program_break(&self) -> Range<u64> {
        let mut pieces = self.regions.iter().filter(|it| it.mapping.path.as_os_str() == "[heap]");
        let first = pieces.next().map_or(0..0, Region::range);
        first.start..pieces.next_back().map_or(first.end, |last| last.range().end)
    }

    /// Gives `owner` the pages of `range` that nobody has yet.
    pub(super) fn claim(&mut self, range: Range<u64>, owner: &Owner) {
        if range.is_empty() || range.end > MAX_ADDRESS || self.overlaps > MAX_OVERLAPS {
            return;
        }
        let index = self.owners.iter().rposition(|known| known == owner).unwrap_or_else(|| {
            self.owners.push(owner.clone());
            self.owners.len() - 1
        });
        self.overlaps += self.taken.range(range.clone()).count();
        let page = page_bytes();
        for gap in self.gaps(range.start / page * page..range.end.next_multiple_of(page)) {
            let is_full = self.taken.len() >= MAX_CLAIMS;
            match self.taken.range_mut(..gap.start).next_back() {
                Some((_, (end, before))) if *end == gap.start && *before == index => *end = gap.end,
                _ if is_full => {}
                _ => _ = self.taken.insert(gap.start, (gap.end, index)),
            }
        }
    }

    /// Divides `range` where its owner changes.
    pub(super) fn pieces(&self, range: Range<u64>) -> Vec<(Range<u64>, Option<&Owner>)> {
        let first = self.taken.range(..=range.start).next_back().map_or(0, |(&start, _)| start);
        let (mut pieces, mut position) = (Vec::new(), range.start);
        for (&start, &(end, owner)) in self.taken.range(first..range.end.max(first)) {
            pieces.push((position..start, None));
            pieces.push((start.max(position)..end.min(range.end), Some(&self.owners[owner])));
            position = position.max(end);
        }
        pieces.push((position..range.end, None));
        pieces.retain(|(piece, _)| !piece.is_empty());
        pieces
    }

    fn gaps(&self, range: Range<u64>) -> Vec<Range<u64>> {
        let pieces = self.pieces(range).into_iter();
        pieces.filter(|(_, owner)| owner.is_none()).map(|(gap, _)| gap).collect()
    }

    /// The unclaimed anonymous memory from the page of `address` up to the next claim or the end of
    /// its mapping. It is `None` if that page itself is not such memory.
    pub(super) fn unclaimed_from(&self, address: u64) -> Option<Range<u64>> {
        let region = self.region_at(address).filter(|it| it.is_anonymous())?;
        let start = address - address % page_bytes();
        let is_taken = self.taken.range(..=start).next_back().is_some_and(|(_, it)| it.0 > start);
        let next = self.taken.range(start..).next().map_or(u64::MAX, |(&next, _)| next);
        (!is_taken).then(|| start..next.min(region.range().end))
    }

    /// The anonymous memory that has pages and no owner yet.
    pub(super) fn unclaimed(&self) -> Vec<Range<u64>> {
        let wanted = |it: &&Region| it.is_anonymous() && it.mapping.is_writable && it.has_pages();
        self.regions.iter().filter(wanted).flat_map(|it| self.gaps(it.range())).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const PAGES: u64 = 24;

    proptest! {
        #[test]
        fn each_page_belongs_to_the_first_that_claimed_it(
            claims in prop::collection::vec((0..PAGES, 0..PAGES, 0..3_usize), 0..20),
            (from, to) in (0..PAGES, 0..PAGES),
        ) {
            let (mut found, mut expected) = (Claims::new(&[]), [None; PAGES as usize]);
            let page = page_bytes();
            for (start, end, heap) in claims {
                found.claim(start * page..end * page, &Owner::Heap(heap));
                (start..end).for_each(|at| _ = expected[at as usize].get_or_insert(heap));
            }
            let pieces = found.pieces(from * page..to * page).into_iter();
            let owners = pieces.flat_map(|(piece, owner)| piece.step_by(page as usize).map(move |_| owner.cloned()));
            prop_assert!(owners.eq((from..to).map(|at| expected[at as usize].map(Owner::Heap))));
        }
    }
}
