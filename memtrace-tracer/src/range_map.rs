//! Values for disjoint ranges of addresses, which split as an address space's mappings do.

use std::collections::BTreeMap;
use std::ops::Range;

#[derive(Clone, Debug)]
pub(crate) struct RangeMap<T>(BTreeMap<u64, (u64, T)>);

impl<T> Default for RangeMap<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T: Clone> RangeMap<T> {
    pub(crate) fn get(&self, address: u64) -> Option<&T> {
        let (_, (end, value)) = self.0.range(..=address).next_back()?;
        (address < *end).then_some(value)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (Range<u64>, &T)> {
        self.0.iter().map(|(&start, (end, value))| (start..*end, value))
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn retain(&mut self, mut keep: impl FnMut(&T) -> bool) {
        self.0.retain(|_, (_, value)| keep(value));
    }

    /// Returns the pieces that it displaces, in order.
    pub(crate) fn insert(&mut self, range: Range<u64>, value: T) -> Vec<(Range<u64>, T)> {
        let displaced = self.take(range.clone());
        if !range.is_empty() {
            self.0.insert(range.start, (range.end, value));
        }
        displaced
    }

    /// Removes the pieces that lie within `range`, and returns them in order.
    pub(crate) fn take(&mut self, range: Range<u64>) -> Vec<(Range<u64>, T)> {
        if range.is_empty() {
            return Vec::new();
        }
        self.split_at(range.start);
        self.split_at(range.end);
        self.0
            .extract_if(range, |_, _| true)
            .map(|(start, (end, value))| (start..end, value))
            .collect()
    }

    /// Makes one range of the two that meet at `address`, if their values are the same.
    pub(crate) fn join_at(&mut self, address: u64)
    where
        T: PartialEq,
    {
        let mut around = self.0.range_mut(..=address).rev();
        if let (Some((&start, (upper_end, upper))), Some((_, (end, lower)))) =
            (around.next(), around.next())
            && start == address
            && *end == address
            && lower == upper
        {
            *end = *upper_end;
            self.0.remove(&address);
        }
    }

    fn split_at(&mut self, address: u64) {
        if let Some((_, (end, value))) = self.0.range_mut(..address).next_back()
            && address < *end
        {
            let upper = (std::mem::replace(end, address), value.clone());
            self.0.insert(address, upper);
        }
    }
}
