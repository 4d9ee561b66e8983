//! Cuts a recording out of a store.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;

use rusqlite::Connection;
use tempfile::NamedTempFile;

use super::{Snapshot, StoredTrace, names, schema};
use crate::profile::Window;
use crate::record::{Account, Update};
use crate::time::start_of;
use crate::trace::{End, EndReason, Point};
use crate::{Error, Result};

impl Snapshot<'_> {
    pub(crate) fn excerpt(&self, parts: &[(StoredTrace, Window)]) -> Result<File> {
        let file = NamedTempFile::new().map_err(Error::no_temporary_file)?;
        let mut db = Connection::open(&file)?;
        schema::create(&db, true)?;
        let transaction = db.transaction()?;
        parts.iter().try_for_each(|(stored, window)| self.copy(stored, *window, &transaction))?;
        transaction.commit()?;
        Ok(file.into_file())
    }

    /// What was allocated in the window, and all that became of it up to the window's moment.
    fn copy(&self, stored: &StoredTrace, window: Window, db: &Connection) -> Result<()> {
        let points = self.points(stored, window.since..window.at)?;
        let Some(first) = points.first() else { return Ok(()) };
        let totals = Point { start: first.start, ..Point::default() };
        let mut copy = StoredTrace { totals, aged_to: stored.grid().last, ..stored.clone() };
        for point in &points {
            copy.totals.extend(point);
            copy.add_point(db, point)?;
        }
        let (trace, at_ms) = (&mut copy.trace, start_of(copy.totals.end));
        trace.started_ms = trace.started_ms.max(start_of(first.start));
        let end = trace.end.filter(|_| copy.totals.end == stored.totals.end);
        trace.end = end.or(Some(End { at_ms, reason: EndReason::Detached }));
        copy.save(db)?;

        let mut stacks = BTreeSet::new();
        for account in Account::ALL {
            let mut buckets: BTreeMap<_, Vec<_>> = BTreeMap::new();
            self.each_bucket(stored, account, window.since..window.at, |tick, change| {
                if change.born < window.until {
                    stacks.insert(change.stack);
                    buckets.entry(tick).or_default().push(change);
                }
            })?;
            for (tick, changes) in buckets {
                copy.ledger(db, account).add(tick, changes, copy.grid())?;
            }
        }
        let id = stored.trace.id;
        let mut update = Update { trace: copy.trace, ..Update::default() };
        for stack in stacks {
            update.stacks.push((stack, self.stack(id, stack)?));
        }
        let stacks = update.stacks.iter();
        for location in
            stacks.flat_map(|(_, stack)| &stack.locations).copied().collect::<BTreeSet<_>>()
        {
            update.locations.push((location, self.location(id, location)?));
        }
        names::save(db, &update)
    }
}
