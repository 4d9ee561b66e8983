//! Values for disjoint ranges of addresses, which split as an address space's mappings do.

use std::collections::BTreeMap;
use std::ops::Range;

use memtrace_common::address::Address;

#[derive(Clone, Debug)]
pub(crate) struct RangeMap<T>(BTreeMap<Address, (Address, T)>);

impl<T> Default for RangeMap<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T: Clone> RangeMap<T> {
    pub(crate) fn get(&self, address: Address) -> Option<&T> {
        let (_, (end, value)) = self.0.range(..=address).next_back()?;
        (address < *end).then_some(value)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (Range<Address>, &T)> {
        self.0.iter().map(|(&start, (end, value))| (start..*end, value))
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn retain(&mut self, mut keep: impl FnMut(&T) -> bool) {
        self.0.retain(|_, (_, value)| keep(value));
    }

    /// Returns the pieces that it displaces, in order.
    pub(crate) fn insert(&mut self, range: Range<Address>, value: T) -> Vec<(Range<Address>, T)> {
        let displaced = self.take(range.clone());
        if !range.is_empty() {
            self.0.insert(range.start, (range.end, value));
        }
        displaced
    }

    /// Removes the pieces that lie within `range`, and returns them in order.
    pub(crate) fn take(&mut self, range: Range<Address>) -> Vec<(Range<Address>, T)> {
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
    pub(crate) fn join_at(&mut self, address: Address)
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

    fn split_at(&mut self, address: Address) {
        if let Some((_, (end, value))) = self.0.range_mut(..address).next_back()
            && address < *end
        {
            let upper = (std::mem::replace(end, address), value.clone());
            self.0.insert(address, upper);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const SIZE: u64 = 24;

    proptest! {
        /// Each step inserts a value, or with `None` takes the range out, and then joins at its ends.
        #[test]
        fn it_behaves_as_an_array_with_one_value_for_each_address(
            steps in prop::collection::vec((0..SIZE, 0..SIZE, prop::option::of(0..3_u8)), 0..40),
        ) {
            let (mut map, mut array) = (RangeMap::default(), [None; SIZE as usize]);
            for (start, end, value) in steps {
                let range = Address(start)..Address(end);
                let displaced = match value {
                    Some(value) => map.insert(range.clone(), value),
                    None => map.take(range.clone()),
                };
                let displaced = displaced
                    .into_iter()
                    .flat_map(|(piece, old)| (piece.start.0..piece.end.0).map(move |at| (at, old)));
                let expected = (start..end).filter_map(|at| {
                    Some((at, std::mem::replace(&mut array[at as usize], value)?))
                });
                prop_assert_eq!(displaced.collect::<Vec<_>>(), expected.collect::<Vec<_>>());
                map.join_at(range.start);
                map.join_at(range.end);
                for at in 0..SIZE {
                    prop_assert_eq!(map.get(Address(at)).copied(), array[at as usize]);
                }
                prop_assert!(map.iter().all(|(piece, _)| !piece.is_empty()));
            }
        }
    }
}
