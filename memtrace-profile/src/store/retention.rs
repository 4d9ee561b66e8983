//! Keeps a daemon's store within `--retain` and `--max-disk`.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use rusqlite::Connection;

use super::compact::fold_before;
use super::surveys;
use super::traces::{self, OOM_KILLED, StoredTrace};
use crate::Result;
use crate::record::Account;
use crate::time::{Tick, start_of};
use crate::trace::TraceId;

/// For want of room, a trace is not deleted so soon after its end that nobody could have looked.
const GRACE_SECONDS: u32 = 60;
/// This much history makes a good leak verdict, and this little still makes one.
const AMPLE_SECONDS: u32 = 300;
const SCANT_SECONDS: u32 = 30;

/// This many surveys of a subject make a good verdict.
const AMPLE_SURVEYS: usize = 32;

/// One way to make room.
#[derive(Clone, Copy)]
enum Step {
    /// Deletes the oldest trace and the oldest cgroup that have ended, and not by an OOM kill.
    DeleteEnded,
    /// Deletes the oldest OOM kill that the same process has since had again.
    DeleteRepeatedKill,
    /// Deletes the oldest OOM kill.
    DeleteKill,
    /// Folds the older half of each live trace's history, but not its last so many seconds.
    FoldLive(u32),
    /// The same for the traces that are too newly ended to be deleted.
    FoldEnded(u32),
    /// The same for OOM kills. Folding keeps what a process held at its end.
    FoldKills(u32),
    /// Drops every other survey of each subject that has more than so many.
    ThinSurveys(usize),
}

/// Each step is repeated until the store fits, or until it has nothing more to take. So what the user
/// is likeliest to want goes last: a leak verdict, and what each process held at its newest OOM kill.
const STEPS: [Step; 13] = [
    Step::DeleteEnded,
    Step::ThinSurveys(AMPLE_SURVEYS),
    Step::FoldLive(AMPLE_SECONDS),
    Step::FoldEnded(AMPLE_SECONDS),
    Step::DeleteRepeatedKill,
    Step::FoldEnded(SCANT_SECONDS),
    Step::FoldLive(SCANT_SECONDS),
    Step::FoldKills(SCANT_SECONDS),
    Step::ThinSurveys(1),
    Step::FoldEnded(0),
    Step::FoldKills(0),
    Step::FoldLive(0),
    Step::DeleteKill,
];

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
        while delete(db, traces::first_ended(db, start_of(oldest), false)?)? {}
        while surveys::delete_first_ended(db, start_of(oldest), false)? {}
        // Folding rewrites the baseline, so a little is let pile up first.
        for trace in live.values_mut() {
            if oldest.since(trace.horizon.max(trace.totals.start)) > retained / 16 {
                fold_before(db, trace, oldest)?;
            }
        }
        let fits = || Result::<_>::Ok(bytes_used(db)? <= self.max_disk - 2 * self.log_bytes());
        for step in STEPS {
            loop {
                if fits()? {
                    return Ok(true);
                }
                if !step.take(db, live, now - GRACE_SECONDS)? {
                    break;
                }
            }
        }
        fits()
    }
}

impl Step {
    /// Deletes no trace that ended at `grace` or later. Returns whether there was anything to take.
    fn take(
        self,
        db: &Connection,
        live: &mut HashMap<TraceId, StoredTrace>,
        grace: Tick,
    ) -> Result<bool> {
        let ended = || StoredTrace::load(db, &format!("ended_ms IS NOT NULL AND NOT {OOM_KILLED}"));
        let kills = || StoredTrace::load(db, OOM_KILLED);
        let delete_first = |spare_killed| {
            let trace = traces::first_ended(db, start_of(grace), spare_killed)?;
            Ok(delete(db, trace)? | surveys::delete_first_ended(db, start_of(grace), spare_killed)?)
        };
        match self {
            Self::DeleteEnded => delete_first(true),
            Self::DeleteRepeatedKill => delete(db, first_repeated(kills()?, grace)),
            Self::DeleteKill => delete_first(false),
            Self::ThinSurveys(kept) => surveys::halve(db, kept),
            Self::FoldLive(kept) => halve(db, live.values_mut(), kept),
            Self::FoldEnded(kept) => halve(db, &mut ended()?, kept),
            Self::FoldKills(kept) => halve(db, &mut kills()?, kept),
        }
    }
}

fn delete(db: &Connection, trace: Option<TraceId>) -> Result<bool> {
    trace.map(|trace| traces::delete(db, trace)).transpose().map(|deleted| deleted.is_some())
}

/// The oldest of the `kills` before `grace` that is not the newest of its process.
fn first_repeated(mut kills: Vec<StoredTrace>, grace: Tick) -> Option<TraceId> {
    kills.sort_by_key(|kill| kill.trace.end.map(|end| end.at_ms));
    let mut seen = HashSet::new();
    let repeated: Vec<_> = kills.iter().rev().filter(|kill| !seen.insert(kill.lineage())).collect();
    repeated.last().filter(|kill| kill.totals.end <= grace).map(|kill| kill.trace.id)
}

/// Folds the older half of each trace's history, but leaves `kept` seconds. Returns whether any had
/// some to fold.
fn halve<'a>(
    db: &Connection,
    traces: impl IntoIterator<Item = &'a mut StoredTrace>,
    kept: u32,
) -> Result<bool> {
    let mut has_folded = false;
    for trace in traces {
        let (start, end) = (trace.horizon.max(trace.totals.start), trace.totals.end);
        let horizon = (start + end.since(start) / 2).min(end - kept);
        if horizon.since(start) > kept / 8 {
            has_folded |= fold_before(db, trace, horizon)?;
        }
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
