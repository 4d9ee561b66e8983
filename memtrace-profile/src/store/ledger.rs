//! One account of one trace: its buckets of changes, and the checkpoints that sum them.

use std::ops::Range;

use rusqlite::{Connection, MAIN_DB, params};

use super::encoding::{decode_changes, encode_changes};
use super::grid::Grid;
use super::pieces::Pieces;
use crate::Result;
use crate::record::{Account, Change};
use crate::time::Tick;
use crate::trace::TraceId;

/// Replaying less than this is quicker than a checkpoint is worth.
const MIN_BYTES_PER_CHECKPOINT: u64 = 64 << 10;

pub(super) struct Ledger<'a> {
    pub(super) db: &'a Connection,
    pub(super) trace: TraceId,
    pub(super) account: Account,
}

#[derive(Clone, Copy)]
enum Table {
    /// A row holds what happened in the period that starts at its tick.
    Buckets,
    /// A row holds all that happened before its tick.
    Checkpoints,
}

impl Table {
    fn name(self) -> &'static str {
        match self {
            Self::Buckets => "buckets",
            Self::Checkpoints => "checkpoints",
        }
    }

    fn rows(self) -> String {
        format!("{} WHERE trace = ? AND account = ? AND tick >= ? AND tick < ?", self.name())
    }
}

impl Ledger<'_> {
    /// Visits all that happened before `at` to what was allocated from `since` on, in the runs of
    /// [`decode_changes`].
    pub(super) fn replay(
        &self,
        since: Tick,
        at: Tick,
        mut visit: impl FnMut(&[Change]),
    ) -> Result<()> {
        let checkpoint = self.ticks(Table::Checkpoints, since + 1..at + 1)?.pop();
        if let Some(tick) = checkpoint {
            self.read(Table::Checkpoints, tick..tick + 1, since, |_, run| visit(run))?;
        }
        self.read(Table::Buckets, checkpoint.unwrap_or(since)..at, since, |_, run| visit(run))
    }

    /// Visits what happened in `ticks` to what was allocated in them, with the tick of its bucket.
    pub(super) fn each_bucket(
        &self,
        ticks: Range<Tick>,
        visit: impl FnMut(Tick, &[Change]),
    ) -> Result<()> {
        self.read(Table::Buckets, ticks.clone(), ticks.start, visit)
    }

    /// Makes one bucket of a period: of those that it holds already, and of `changes`.
    pub(super) fn merge(
        &self,
        period: Range<Tick>,
        mut changes: Vec<Change>,
        grid: Grid,
    ) -> Result<()> {
        self.read(Table::Buckets, period.clone(), Tick::MIN, |_, run| changes.extend(run))?;
        self.delete(Table::Buckets, period.clone())?;
        self.add(period.start, changes, grid)
    }

    /// Makes the bucket of a period that has none.
    pub(super) fn add(&self, start: Tick, changes: Vec<Change>, grid: Grid) -> Result<()> {
        self.insert(Table::Buckets, start, &encode_changes(changes, grid))
    }

    /// Brings the buckets and checkpoints into line with the grid.
    pub(super) fn compact(&self, grid: Grid) -> Result<()> {
        let ticks = self.ticks(Table::Buckets, Tick::MIN..Tick::MAX)?;
        for group in ticks.chunk_by(|&a, &b| grid.floor(a) == grid.floor(b)) {
            if group.len() > 1 {
                self.merge(grid.period(group[0]), Vec::new(), grid)?;
            }
        }
        // One checkpoint for each doubling of age is kept, and none inside a period.
        let mut is_newest = true;
        for tick in self.ticks(Table::Checkpoints, Tick::MIN..Tick::MAX)?.into_iter().rev() {
            let age = grid.last.since(tick);
            let is_round = tick.is_multiple_of((age / 2).next_power_of_two());
            if grid.floor(tick) == tick && (is_newest || is_round) {
                is_newest = false;
            } else {
                self.delete(Table::Checkpoints, tick..tick + 1)?;
            }
        }
        Ok(())
    }

    /// Sums all that happened before `tick`, if enough has since the last checkpoint.
    pub(super) fn checkpoint(&self, tick: Tick, grid: Grid) -> Result<()> {
        let last = self.ticks(Table::Checkpoints, Tick::MIN..Tick::MAX)?.pop().unwrap_or(Tick::MIN);
        let (since, before) =
            (self.bytes(Table::Buckets, last..tick)?, self.bytes(Table::Checkpoints, last..tick)?);
        // Writing one costs as much as it is large, so the larger they are, the rarer.
        if since < MIN_BYTES_PER_CHECKPOINT.max(before / 4) {
            return Ok(());
        }
        let mut changes = Vec::new();
        self.replay(Tick::MIN, tick, |run| changes.extend(run))?;
        self.insert(Table::Checkpoints, tick, &encode_changes(changes, grid))
    }

    pub(super) fn drop_checkpoints(&self) -> Result<()> {
        self.delete(Table::Checkpoints, Tick::MIN..Tick::MAX)
    }

    fn key(&self, ticks: Range<Tick>) -> (TraceId, u32, Tick, Tick) {
        (self.trace, self.account as u32, ticks.start, ticks.end)
    }

    fn bytes(&self, table: Table, within: Range<Tick>) -> Result<u64> {
        let sql = format!("SELECT coalesce(sum(length(changes)), 0) FROM {}", table.rows());
        Ok(self.db.prepare_cached(&sql)?.query_row(self.key(within), |row| row.get(0))?)
    }

    fn ticks(&self, table: Table, within: Range<Tick>) -> Result<Vec<Tick>> {
        let mut select =
            self.db.prepare_cached(&format!("SELECT tick FROM {} ORDER BY tick", table.rows()))?;
        Ok(select.query_map(self.key(within), |row| row.get(0))?.collect::<Result<_, _>>()?)
    }

    fn read(
        &self,
        table: Table,
        ticks: Range<Tick>,
        since: Tick,
        mut visit: impl FnMut(Tick, &[Change]),
    ) -> Result<()> {
        let mut select = self
            .db
            .prepare_cached(&format!("SELECT rowid, tick FROM {} ORDER BY tick", table.rows()))?;
        let mut rows = select.query(self.key(ticks))?;
        while let Some(row) = rows.next()? {
            let (id, tick) = row.try_into()?;
            let blob = self.db.blob_open(MAIN_DB, table.name(), "changes", id, true)?;
            let read_at = |buffer: &mut [u8], offset| Ok(blob.read_at_exact(buffer, offset)?);
            decode_changes(Pieces::new(blob.len(), read_at), since, |run| visit(tick, run))?;
        }
        Ok(())
    }

    fn delete(&self, table: Table, ticks: Range<Tick>) -> Result<()> {
        self.db
            .prepare_cached(&format!("DELETE FROM {}", table.rows()))?
            .execute(self.key(ticks))?;
        Ok(())
    }

    fn insert(&self, table: Table, tick: Tick, changes: &[u8]) -> Result<()> {
        let mut insert =
            self.db.prepare_cached(&format!("INSERT INTO {} VALUES (?, ?, ?, ?)", table.name()))?;
        insert.execute(params![self.trace, self.account as u32, tick, changes])?;
        Ok(())
    }
}
