//! Finds the ranges of code that hold an address. The ranges may overlap.

use gimli::RangeIter;

use super::sections::Bytes;

struct Entry<T> {
    begin: u64,
    end: u64,
    /// The highest end of this range and of all that come before it.
    reach: u64,
    value: T,
}

pub(super) struct RangeIndex<T>(Vec<Entry<T>>);

impl<T> FromIterator<(gimli::Range, T)> for RangeIndex<T> {
    fn from_iter<I: IntoIterator<Item = (gimli::Range, T)>>(ranges: I) -> Self {
        // A linker leaves the address 0 in the entries of code that it has discarded.
        let kept = ranges.into_iter().filter(|(range, _)| (1..range.end).contains(&range.begin));
        let mut entries: Vec<_> = kept
            .map(|(gimli::Range { begin, end }, value)| Entry { begin, end, reach: 0, value })
            .collect();
        // A search goes backwards. Of several copies of a C++ function, the linker keeps the first.
        entries.reverse();
        entries.sort_by_key(|entry| entry.begin);
        entries.shrink_to_fit();
        let mut reach = 0;
        for entry in &mut entries {
            reach = reach.max(entry.end);
            entry.reach = reach;
        }
        Self(entries)
    }
}

impl<T> RangeIndex<T> {
    /// The values of the ranges that hold `address`. The range that begins nearest comes first.
    pub(super) fn containing(&self, address: u64) -> impl Iterator<Item = &T> {
        let before = &self.0[..self.0.partition_point(|entry| entry.begin <= address)];
        let reaching = before.iter().rev().take_while(move |entry| entry.reach > address);
        reaching.filter(move |entry| entry.end > address).map(|entry| &entry.value)
    }
}

/// The ranges of a list, up to any damage in it.
pub(super) fn each(list: gimli::Result<RangeIter<Bytes>>) -> impl Iterator<Item = gimli::Range> {
    let mut list = list.ok();
    std::iter::from_fn(move || list.as_mut()?.next().ok()?)
}
