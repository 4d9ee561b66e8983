//! One sum for each row of a query.
//!
//! Summing a long history is bound by misses of the processor's cache, so a column is kept small. It
//! ends soon after its last sum that is not zero, and its sums have 32 bits until one needs more.

/// A column grows by an eighth, and by at most this many rows beyond the one that it needs.
const MAX_SPARE_ROWS: usize = 1024;

/// The sums wrap at 64 bits, since a free may be met before its allocation. At most one of the two
/// vectors has any rows.
#[derive(Clone, Default)]
pub(super) struct Column {
    narrow: Vec<i32>,
    wide: Vec<u64>,
}

impl Column {
    /// Adds `more`, and subtracts `less`.
    #[inline]
    pub(super) fn add(&mut self, row: usize, more: u64, less: u64) {
        let amount = more.wrapping_sub(less);
        if let Some(sum) = self.narrow.get_mut(row)
            && let Ok(fitting) = i32::try_from(amount.wrapping_add(*sum as u64) as i64)
        {
            *sum = fitting;
        } else if let Some(sum) = self.wide.get_mut(row) {
            *sum = sum.wrapping_add(amount);
        } else if amount != 0 {
            self.grow_and_add(row, amount);
        }
    }

    #[cold]
    #[inline(never)]
    fn grow_and_add(&mut self, row: usize, amount: u64) {
        let length = row + 1 + MAX_SPARE_ROWS.min(row / 8);
        if !self.wide.is_empty() {
            self.wide.resize(length, 0);
        } else if row >= self.narrow.len() {
            self.narrow.resize(length, 0);
        } else {
            self.wide = std::mem::take(&mut self.narrow).iter().map(|&sum| sum as u64).collect();
        }
        self.add(row, amount, 0);
    }

    #[inline]
    pub(super) fn get(&self, row: usize) -> u64 {
        match self.narrow.get(row) {
            Some(&sum) => sum as u64,
            None => self.wide.get(row).copied().unwrap_or(0),
        }
    }
}

/// A sum of allocations less frees, or zero if the frees are more.
pub(super) fn positive(sum: u64) -> u64 {
    (sum as i64).max(0) as u64
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_column_takes_more_memory_only_when_a_sum_needs_it() {
        let mut column = Column::default();
        column.add(100, 7, 7);
        assert_eq!((column.narrow.len(), column.wide.len()), (0, 0));
        column.add(0, 0, 5);
        column.add(1, i32::MAX as u64, 0);
        assert_eq!((&column.narrow[..], column.wide.len()), (&[-5, i32::MAX][..], 0));
        column.add(1, 1, 0);
        assert_eq!(
            (column.narrow.len(), &column.wide[..]),
            (0, &[5_u64.wrapping_neg(), 1 << 31][..])
        );
    }

    fn amount() -> impl Strategy<Value = u64> {
        prop_oneof![20 => 0..1_u64 << 30, 1 => any::<u64>()]
    }

    proptest! {
        #[test]
        fn sums_are_those_of_64_bits(changes in prop::collection::vec((0..20_usize, amount(), amount()), 0..60)) {
            let (mut column, mut expected) = (Column::default(), [0_u64; 30]);
            for (row, more, less) in changes {
                column.add(row, more, less);
                expected[row] = expected[row].wrapping_add(more).wrapping_sub(less);
            }
            prop_assert_eq!(std::array::from_fn(|row| column.get(row)), expected);
        }
    }
}
