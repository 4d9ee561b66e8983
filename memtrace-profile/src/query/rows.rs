//! Numbers the IDs that a query meets, so that what it knows of each can lie in a vector.

use foldhash::HashMap;

const NO_ROW: u32 = u32::MAX;
/// The table by ID has at most this many slots for each row, beyond a few that it may always have.
const SLOTS_PER_ROW: usize = 4;
const FREE_SLOTS: usize = 1024;

/// The first ID that is met gets row 0, the next row 1, and so on.
#[derive(Default)]
pub(super) struct Rows {
    /// The row of each ID, at that ID. A trace numbers its stacks and locations from 0, so a query that
    /// meets many of them finds nearly all here.
    table: Vec<u32>,
    /// The rows of the IDs that would have left the table mostly empty.
    outliers: HashMap<u32, u32>,
    ids: Vec<u32>,
}

impl Rows {
    /// About how much memory a row takes here.
    pub(super) const BYTES_EACH: usize = 24;

    /// The row of an ID. One that has no row yet gets the next.
    #[inline]
    pub(super) fn of(&mut self, id: u32) -> usize {
        match self.table.get(id as usize) {
            Some(&row) if row != NO_ROW => row as usize,
            _ => self.find_or_add(id) as usize,
        }
    }

    #[cold]
    fn find_or_add(&mut self, id: u32) -> u32 {
        let (slot, next) = (id as usize, self.ids.len() as u32);
        let row = if slot < FREE_SLOTS + SLOTS_PER_ROW * self.ids.len() {
            self.table.resize(self.table.len().max(slot + 1), NO_ROW);
            self.table[slot] = self.outliers.remove(&id).unwrap_or(next);
            self.table[slot]
        } else {
            *self.outliers.entry(id).or_insert(next)
        };
        if row == next {
            self.ids.push(id);
        }
        row
    }

    /// The ID of each row.
    pub(super) fn ids(&self) -> &[u32] {
        &self.ids
    }

    pub(super) fn len(&self) -> usize {
        self.ids.len()
    }

    /// The ID and the row of each row that `is_wanted`, in the order of the IDs.
    pub(super) fn into_ascending(self, is_wanted: impl Fn(usize) -> bool) -> Vec<(u32, u32)> {
        drop((self.table, self.outliers));
        let all = self.ids.into_iter().zip(0..);
        let mut wanted = Vec::from_iter(all.filter(|&(_, row)| is_wanted(row as usize)));
        wanted.sort_unstable_by_key(|&(id, _)| id);
        wanted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outlier_keeps_its_row_once_the_table_reaches_it() {
        let ids = Vec::from_iter([u32::MAX, 5000].into_iter().chain((0..5000).rev()));
        let mut rows = Rows::default();
        for _ in 0..3 {
            assert!(ids.iter().map(|&id| rows.of(id)).eq(0..ids.len()));
        }
        assert_eq!(rows.ids(), ids);
        assert_eq!((rows.table.len(), rows.outliers.len()), (5001, 1));
    }
}
