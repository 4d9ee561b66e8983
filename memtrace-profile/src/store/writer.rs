//! Appends ticks to a store. There is one writer at a time, and it holds a lock on the file.

use std::collections::HashMap;
use std::fs::{File, TryLockError};
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use rusqlite::Connection;

use super::files::Files;
use super::retention::Retention;
use super::traces::StoredTrace;
use super::{compact, names, schema, surveys};
use crate::record::{Account, SurveyUpdate, Update};
use crate::time::{self, Tick};
use crate::trace::{Point, TraceId};
use crate::{Error, Result};

#[derive(Clone, Copy, Debug)]
pub enum Purpose {
    /// Everything is kept, and a query covers every trace in it.
    Recording,
    History(Retention),
}

pub struct Writer {
    db: Connection,
    purpose: Purpose,
    live: HashMap<TraceId, StoredTrace>,
    fits_disk: bool,
    packer: surveys::Packer,
    /// Declared after `db`, so as to be closed after it: closing any descriptor of a file drops the
    /// locks that SQLite holds on it.
    _lock: File,
}

impl Writer {
    /// Opens the store at `path`, which must exist; an empty file becomes a new store. Traces that
    /// were left open are ended, as lost.
    pub fn open(path: &Path, purpose: Purpose) -> Result<Self> {
        let has_mark = schema::is_store(path);
        let lock = lock(path)?;
        let is_new = lock.metadata().is_ok_and(|metadata| metadata.len() == 0);
        let files = path.canonicalize().and_then(|real| Files::of(&lock, &real));
        if let Some(cut) = files.ok().and_then(|files| files.cut()) {
            return Err(Error::damaged(format!("it is {cut}")));
        }
        let db = Connection::open(schema::plain_name(path))?;
        db.set_prepared_statement_cache_capacity(64);
        if is_new {
            schema::create(&db, matches!(purpose, Purpose::Recording))?;
        }
        if !has_mark && !is_new {
            return Err(Error::damaged("its header is not that of a memtrace file"));
        }
        schema::check(&db, path)?;
        schema::verify(&db)?;
        // In WAL mode this syncs only at checkpoints: a crash of the machine may lose the last
        // ticks, and never the store.
        db.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")?;
        if let Purpose::History(retention) = purpose {
            db.pragma_update(None, "wal_autocheckpoint", (retention.log_bytes() / 4096).max(1))?;
            db.pragma_update(None, "journal_size_limit", retention.log_bytes())?;
        }
        schema::migrate(&db)?;
        surveys::end_open_cgroups(&db)?;
        for mut trace in StoredTrace::load(&db, "ended_ms IS NULL")? {
            trace.abandon();
            trace.save(&db)?;
        }
        let packer = surveys::Packer::new();
        Ok(Self { db, purpose, live: HashMap::new(), fits_disk: true, packer, _lock: lock })
    }

    /// An ID that no trace in this store has had.
    pub fn next_trace_id(&self) -> Result<TraceId> {
        Ok(self.db.query_row("SELECT last_trace + 1 FROM store", [], |row| row.get(0))?)
    }

    /// False when there is nothing left to fold or delete, and the store is still too large.
    pub fn fits_disk(&self) -> bool {
        self.fits_disk
    }

    /// Stores the updates, all or none. After a failure they may be tried again.
    pub fn append(&mut self, updates: &[Update]) -> Result<()> {
        // What is known of a trace has run ahead of the file, and is read from there again.
        self.try_append(updates).inspect_err(|_| self.live.clear())
    }

    /// Stores the surveys, all or none. Storing one again does no harm.
    pub fn append_surveys(&mut self, updates: &[SurveyUpdate]) -> Result<()> {
        let oldest = match self.purpose {
            Purpose::History(retention) => {
                time::now().saturating_sub(retention.retain.as_millis() as u64)
            }
            Purpose::Recording => 0,
        };
        let db = self.db.transaction()?;
        for update in updates {
            surveys::age(&db, surveys::save(&db, &mut self.packer, update)?, oldest)?;
        }
        Ok(db.commit()?)
    }

    fn try_append(&mut self, updates: &[Update]) -> Result<()> {
        if self.live.is_empty() {
            self.live.extend(
                StoredTrace::load(&self.db, "ended_ms IS NULL")?
                    .into_iter()
                    .map(|stored| (stored.trace.id, stored)),
            );
        }
        let db = self.db.transaction()?;
        for of_trace in updates.chunk_by(|a, b| a.trace.id == b.trace.id) {
            for update in of_trace {
                names::save(&db, update)?;
                if let Some(point) = &update.point {
                    append_point(&db, &mut self.live, update, point)?;
                }
            }
            // An idle trace brings several ticks at once, and its totals need saving only after the last.
            if let Some(stored) = self.live.get(&of_trace[0].trace.id) {
                stored.save_totals(&db)?;
            }
        }
        let now = updates.iter().filter_map(|update| Some(update.point.as_ref()?.start)).max();
        if let Purpose::History(retention) = self.purpose {
            let now = now.unwrap_or_else(|| time::tick_of(time::now()));
            self.fits_disk = retention.enforce(&db, &mut self.live, now)?;
        }
        Ok(db.commit()?)
    }

    /// Leaves the store as one file, which needs no write access to be read.
    pub fn close(self) -> Result<()> {
        match self.db.execute_batch("PRAGMA journal_mode = DELETE") {
            // A reader is still at it. The log then stays, which is as good.
            Err(error) if error.sqlite_error_code() == Some(rusqlite::ErrorCode::DatabaseBusy) => {
                Ok(())
            }
            result => Ok(result?),
        }
    }
}

fn append_point(
    db: &Connection,
    live: &mut HashMap<TraceId, StoredTrace>,
    update: &Update,
    point: &Point,
) -> Result<()> {
    let id = update.trace.id;
    let is_described = live.get(&id).is_some_and(|stored| stored.trace == update.trace);
    // The usual case, which needs nothing read or replaced. A query can make one tick come in parts.
    let is_new_tick = live.get(&id).is_none_or(|stored| stored.totals.end <= point.start);
    let mut stored = match live.remove(&id) {
        Some(stored) => stored,
        None => {
            db.execute("UPDATE store SET last_trace = max(last_trace, ?)", [id])?;
            let totals = Point { start: point.start, end: point.end, ..Point::default() };
            StoredTrace {
                trace: update.trace.clone(),
                totals,
                horizon: Tick::MIN,
                aged_to: Tick::MIN,
            }
        }
    };
    let due_before = compact::last_due(&stored);
    stored.totals.extend(point);
    if !is_described {
        stored.trace.clone_from(&update.trace);
        stored.save(db)?;
    }

    let period = point.start..point.end;
    match is_new_tick {
        true => stored.add_point(db, point)?,
        false => stored.merge_points(db, period.clone(), Some(point))?,
    }
    for account in Account::ALL {
        let of_account = update.changes.iter().filter(|change| change.0 == account);
        let (changes, ledger): (Vec<_>, _) =
            (of_account.map(|change| change.1).collect(), stored.ledger(db, account));
        match is_new_tick {
            _ if changes.is_empty() => {}
            true => ledger.add(point.start, changes, stored.grid())?,
            false => ledger.merge(period.clone(), changes, stored.grid())?,
        }
    }
    if compact::last_due(&stored) != due_before {
        compact::checkpoint(db, &stored)?;
        compact::merge_periods(db, &stored)?;
    }
    if stored.trace.is_live() {
        live.insert(id, stored);
    }
    Ok(())
}

fn lock(path: &Path) -> Result<File> {
    let unavailable =
        |error| Error::Unavailable(format!("cannot open {}: {error}", path.display()));
    let file = File::options().read(true).write(true).open(path).map_err(unavailable)?;
    // A reader takes the lock for an instant, to see whether anyone is writing.
    for _ in 0..20 {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::WouldBlock) => sleep(Duration::from_millis(10)),
            Err(TryLockError::Error(error)) => return Err(unavailable(error)),
        }
    }
    Err(Error::Unavailable(format!(
        "another memtraced is already using {}. Stop it, or give this one its own --data-dir",
        path.parent().unwrap_or(path).display()
    )))
}
