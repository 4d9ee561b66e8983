//! Keeps a daemon's store within `--retain` and `--max-disk`.

use std::collections::HashMap;
use std::time::Duration;

use rusqlite::Connection;

use super::compact::fold_before;
use super::traces::{self, StoredTrace};
use crate::Result;
use crate::record::Account;
use crate::time::{Tick, start_of};
use crate::trace::TraceId;

/// For want of room, a trace is not deleted so soon after its end that nobody could have looked.
const GRACE_SECONDS: u32 = 60;

#[derive(Clone, Copy, Debug)]
pub struct Retention {
    pub retain: Duration,
    pub max_disk: u64,
}

impl Retention {
    pub const MIN_DISK: u64 = 1 << 20;

    /// The share of the disk that is left to the write-ahead log.
    pub(super) fn log_bytes(self) -> u64 {
        (self.max_disk / 8).min(4 << 20)
    }

    /// Returns whether the store fits its disk.
    pub(super) fn enforce(
        self,
        db: &Connection,
        live: &mut HashMap<TraceId, StoredTrace>,
        now: Tick,
    ) -> Result<bool> {
        let retained = u32::try_from(self.retain.as_secs()).unwrap_or(u32::MAX);
        let oldest = now - retained;
        while delete_one_ended_before(db, oldest, false)? {}
        // Folding rewrites the baseline, so a little is let pile up first.
        for trace in live.values_mut() {
            if oldest.since(trace.horizon.max(trace.totals.start)) > retained / 16 {
                fold_before(db, trace, oldest)?;
            }
        }
        while bytes_used(db)? > self.max_disk - 2 * self.log_bytes() {
            // What the OOM killer ended is the likeliest to be wanted.
            let delete =
                |spare_killed| delete_one_ended_before(db, now - GRACE_SECONDS, spare_killed);
            if !(delete(true)? || halve(db, live)? || delete(false)?) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

fn delete_one_ended_before(db: &Connection, tick: Tick, spare_killed: bool) -> Result<bool> {
    let trace = traces::first_ended(db, start_of(tick), spare_killed)?;
    trace.map(|trace| traces::delete(db, trace)).transpose().map(|deleted| deleted.is_some())
}

/// Folds the older half of each live trace's history. Returns whether any had some to fold.
fn halve(db: &Connection, live: &mut HashMap<TraceId, StoredTrace>) -> Result<bool> {
    let mut has_folded = false;
    for trace in live.values_mut() {
        let start = trace.horizon.max(trace.totals.start);
        let middle = start + trace.totals.end.since(start) / 2;
        has_folded |= fold_before(db, trace, middle)?;
        for account in Account::ALL {
            trace.ledger(db, account).drop_checkpoints()?;
        }
    }
    Ok(has_folded)
}

fn bytes_used(db: &Connection) -> Result<u64> {
    let pragma = |name| db.pragma_query_value(None, name, |row| row.get::<_, u64>(0));
    Ok((pragma("page_count")? - pragma("freelist_count")?) * pragma("page_size")?)
}
