//! Merges a trace's history as it ages.

use rusqlite::Connection;

use super::StoredTrace;
use super::ledger::Ledger;
use crate::Result;
use crate::record::Account;
use crate::time::Tick;

/// Each trace is compacted, and perhaps given a checkpoint, when its clock passes a multiple of this.
pub(super) const EVERY_TICKS: Tick = 64;

impl StoredTrace {
    pub(super) fn ledger<'a>(&self, db: &'a Connection, account: Account) -> Ledger<'a> {
        Ledger { db, trace: self.trace.id, account }
    }

    pub(super) fn compact(&self, db: &Connection) -> Result<()> {
        let grid = self.grid();
        for group in self.point_starts(db)?.chunk_by(|&a, &b| grid.floor(a) == grid.floor(b)) {
            if group.len() > 1 {
                self.merge_points(db, grid.period(group[0]), None)?;
            }
        }
        Account::ALL.into_iter().try_for_each(|account| self.ledger(db, account).compact(grid))
    }

    pub(super) fn checkpoint(&self, db: &Connection) -> Result<()> {
        let grid = self.grid();
        let tick = grid.floor(grid.last - grid.last % EVERY_TICKS);
        Account::ALL
            .into_iter()
            .try_for_each(|account| self.ledger(db, account).checkpoint(tick, grid))
    }

    /// Folds the periods that end by `tick` into the baseline. Returns whether there were any.
    pub(super) fn fold_before(&mut self, db: &Connection, tick: Tick) -> Result<bool> {
        let horizon = self.grid().floor(tick.min(self.grid().last));
        if horizon <= self.horizon.max(self.totals.start) {
            return Ok(false);
        }
        self.horizon = horizon;
        self.save(db)?;
        self.compact(db)?;
        Ok(true)
    }
}
