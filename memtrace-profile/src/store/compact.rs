//! Merges a trace's history as it ages.

use rusqlite::Connection;

use super::traces::StoredTrace;
use crate::Result;
use crate::record::Account;
use crate::time::Tick;

/// Each trace is compacted, and perhaps given a checkpoint, once in this many seconds of its own clock.
const EVERY_SECONDS: u32 = 64;

/// The tick at which the trace was last due for compaction. It changes when the next one is due.
pub(super) fn last_due(stored: &StoredTrace) -> Tick {
    stored.grid().last.round_down(EVERY_SECONDS)
}

/// Merges the points and the buckets that have come to lie in one period.
pub(super) fn merge_periods(db: &Connection, stored: &StoredTrace) -> Result<()> {
    let grid = stored.grid();
    for group in stored.point_starts(db)?.chunk_by(|&a, &b| grid.floor(a) == grid.floor(b)) {
        if group.len() > 1 {
            stored.merge_points(db, grid.period(group[0]), None)?;
        }
    }
    Account::ALL.into_iter().try_for_each(|account| stored.ledger(db, account).compact(grid))
}

/// Gives a checkpoint to each account in which enough has happened since its last one.
pub(super) fn checkpoint(db: &Connection, stored: &StoredTrace) -> Result<()> {
    let grid = stored.grid();
    let tick = grid.floor(last_due(stored));
    Account::ALL
        .into_iter()
        .try_for_each(|account| stored.ledger(db, account).checkpoint(tick, grid))
}

/// Folds the periods that end by `tick` into the baseline. Returns whether there were any.
pub(super) fn fold_before(db: &Connection, stored: &mut StoredTrace, tick: Tick) -> Result<bool> {
    let horizon = stored.grid().floor(tick.min(stored.grid().last));
    if horizon <= stored.horizon.max(stored.totals.start) {
        return Ok(false);
    }
    stored.horizon = horizon;
    stored.save(db)?;
    merge_periods(db, stored)?;
    Ok(true)
}
