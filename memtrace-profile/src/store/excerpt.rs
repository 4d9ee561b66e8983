//! Cuts a recording out of a store.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::ops::Range;

use rusqlite::Connection;
use tempfile::NamedTempFile;

use super::reader::Snapshot;
use super::traces::StoredTrace;
use super::{names, schema, surveys};
use crate::record::{Account, CodeKind, SurveyUpdate, Update};
use crate::survey::Series;
use crate::time::{Tick, start_of};
use crate::trace::{End, EndReason, Point};
use crate::{Error, Result};

/// A recording that is being filled with parts of another store's traces.
pub(crate) struct Excerpt {
    db: Connection,
    file: NamedTempFile,
    has_format_1: bool,
}

impl Excerpt {
    /// Begins an empty recording in a temporary file. Without surveys, it has format 1.
    pub(crate) fn new(with_surveys: bool) -> Result<Self> {
        let file = NamedTempFile::new().map_err(Error::no_temporary_file)?;
        let db = Connection::open(&file)?;
        schema::create(&db, true)?;
        if with_surveys {
            schema::migrate(&db)?;
        }
        db.execute_batch("BEGIN")?;
        Ok(Self { db, file, has_format_1: !with_surveys })
    }

    /// Returns the finished recording, in a file that no longer has a name.
    pub(crate) fn finish(self) -> Result<File> {
        self.db.execute_batch("COMMIT")?;
        Ok(self.file.into_file())
    }

    pub(crate) fn add_surveys(&self, Series { subject, surveys }: Series) -> Result<()> {
        let update = |survey| SurveyUpdate { subject: subject.clone(), survey: Some(survey) };
        let mut packer = surveys::Packer::new();
        surveys
            .into_iter()
            .try_for_each(|survey| surveys::save(&self.db, &mut packer, &update(survey)).map(drop))
    }

    /// Copies what one trace allocated during `born`, and all that became of that memory before `at`.
    pub(crate) fn add(
        &self,
        from: &Snapshot<'_>,
        stored: &StoredTrace,
        born: Range<Tick>,
        at: Tick,
    ) -> Result<()> {
        let db = &self.db;
        let points = from.points(stored, born.start..at)?;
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
            from.each_bucket(stored, account, born.start..at, |tick, run| {
                if run[0].born < born.end {
                    stacks.extend(run.iter().map(|change| change.stack));
                    buckets.entry(tick).or_default().extend(run);
                }
            })?;
            for (tick, changes) in buckets {
                copy.ledger(db, account).add(tick, changes, copy.grid())?;
            }
        }
        let id = stored.trace.id;
        let mut update = Update { trace: copy.trace, ..Update::default() };
        let stacks = Vec::from_iter(stacks);
        from.each_stack(id, &stacks, |index, stack| {
            update.stacks.push((stacks[index], stack.clone()));
            Ok(())
        })?;
        let locations = update.stacks.iter().flat_map(|(_, stack)| &stack.locations).copied();
        let locations = Vec::from_iter(BTreeSet::from_iter(locations));
        from.each_location(id, &locations, |index, mut location| {
            // A release that reads only format 1 would refuse a kind of code that it does not know.
            if self.has_format_1 && location.kind == CodeKind::Python {
                location.kind = CodeKind::Jit;
            }
            update.locations.push((locations[index], location));
            Ok(())
        })?;
        names::save(db, &update)
    }
}
