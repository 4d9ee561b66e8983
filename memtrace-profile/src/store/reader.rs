//! Opens a store for queries, while it is being written or after.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use rusqlite::{Connection, Transaction};

use super::names;
use super::open::{self, Opened};
use super::schema::{self, FILE_NAME};
use super::surveys::{Entry, StoredSubject};
use super::traces::StoredTrace;
use crate::Result;
use crate::query::{Charge, Meter};
use crate::record::{Account, Change, Location, LocationId, Stack, StackId};
use crate::survey::Survey;
use crate::time::{Tick, UnixMs};
use crate::trace::{Point, TraceId};

/// A row of JSON takes about this many times its length once it has been parsed and copied.
const MEMORY_PER_JSON_BYTE: usize = 3;

pub struct Reader {
    db: Connection,
    has_writer: bool,
    /// What every trace must say, if a part of the store is missing.
    caveat: Option<String>,
    notice: Option<&'static str>,
    meter: Option<Arc<dyn Meter>>,
}

impl Reader {
    /// Opens a recording or a data directory.
    pub fn open(path: &Path) -> Result<Self> {
        let path = if path.is_dir() { path.join(FILE_NAME) } else { path.to_owned() };
        open::as_found(&path).map(Self::new)
    }

    /// Opens a store that this very process is writing. [`Self::open`] would cost it its locks.
    pub fn beside_writer(path: &Path) -> Result<Self> {
        open::beside_writer(path).map(Self::new)
    }

    fn new(Opened { db, has_writer, caveat }: Opened) -> Self {
        Self { db, has_writer, caveat, notice: None, meter: None }
    }

    /// Has every answer give this as the first notice of each live trace.
    #[must_use]
    pub fn with_notice(self, notice: &'static str) -> Self {
        Self { notice: Some(notice), ..self }
    }

    /// Has every answer ask `meter` for the memory that it takes.
    #[must_use]
    pub fn with_meter(self, meter: Arc<dyn Meter>) -> Self {
        Self { meter: Some(meter), ..self }
    }

    /// Asks the meter, if there is one, for memory that the caller adds to an answer.
    pub fn charge(&self, bytes: usize) -> Result<Charge> {
        let mut charge = Charge::new(self.meter.clone());
        charge.add(bytes)?;
        Ok(charge)
    }

    pub(crate) fn snapshot(&self) -> Result<Snapshot<'_>> {
        Ok(Snapshot { db: self.db.unchecked_transaction()?, reader: self })
    }
}

/// The store as it stood at one moment.
pub(crate) struct Snapshot<'a> {
    db: Transaction<'a>,
    reader: &'a Reader,
}

impl Snapshot<'_> {
    pub(crate) fn is_metered(&self) -> bool {
        self.reader.meter.is_some()
    }

    pub(crate) fn charge(&self, bytes: usize) -> Result<Charge> {
        self.reader.charge(bytes)
    }

    /// About how much memory all of a trace's locations take.
    pub(crate) fn location_bytes(&self, trace: TraceId) -> Result<usize> {
        self.json_bytes("octet_length(location)", &format!("locations WHERE trace = {trace}"))
    }

    fn json_bytes(&self, length: &str, rows: &str) -> Result<usize> {
        let sql = format!("SELECT coalesce(sum({length}), 0) FROM {rows}");
        Ok(MEMORY_PER_JSON_BYTE * self.db.query_row(&sql, [], |row| row.get::<_, usize>(0))?)
    }

    pub(crate) fn is_recording(&self) -> Result<bool> {
        Ok(self.db.query_row("SELECT is_recording FROM store", [], |row| row.get(0))?)
    }

    /// Loads all traces, or only the one with this ID.
    pub(crate) fn traces(&self, id: Option<TraceId>) -> Result<Vec<StoredTrace>> {
        let condition = id.map_or("true".to_owned(), |id| format!("id = {id}"));
        if self.is_metered() {
            let length = "octet_length(description) + octet_length(totals)";
            self.charge(self.json_bytes(length, &format!("traces WHERE {condition}"))?)?.keep();
        }
        let mut traces = StoredTrace::load(&self.db, &condition)?;
        if !self.reader.has_writer {
            traces.iter_mut().for_each(StoredTrace::abandon);
        }
        for stored in traces.iter_mut().filter(|stored| stored.trace.is_live()) {
            stored.trace.notices.splice(..0, self.reader.notice.map(str::to_owned));
        }
        for stored in &mut traces {
            stored.trace.notices.splice(..0, self.reader.caveat.clone());
        }
        Ok(traces)
    }

    /// The subjects of surveys, oldest first.
    pub(crate) fn subjects(&self) -> Result<Vec<StoredSubject>> {
        if !schema::has_surveys(&self.db)? {
            return Ok(Vec::new());
        }
        self.charge(self.json_bytes("octet_length(description)", "subjects")?)?.keep();
        StoredSubject::load(&self.db, self.reader.has_writer)
    }

    pub(crate) fn survey_entries(&self, subject: &StoredSubject) -> Result<Vec<Entry>> {
        subject.entries(&self.db)
    }

    pub(crate) fn survey(&self, subject: &StoredSubject, at_ms: UnixMs) -> Result<Survey> {
        let (survey, bytes) = subject.survey(&self.db, at_ms)?;
        self.charge(bytes)?.keep();
        Ok(survey)
    }

    pub(crate) fn points(&self, trace: &StoredTrace, ticks: Range<Tick>) -> Result<Vec<Point>> {
        trace.points(&self.db, ticks)
    }

    /// Visits all that happened in `ticks` to what was allocated in them. The changes come in runs:
    /// slices that are never empty, and whose changes all have the same `born`.
    pub(crate) fn replay(
        &self,
        trace: &StoredTrace,
        account: Account,
        ticks: Range<Tick>,
        visit: impl FnMut(&[Change]),
    ) -> Result<()> {
        trace.ledger(&self.db, account).replay(ticks.start, ticks.end, visit)
    }

    /// The same, bucket by bucket, each with its first tick.
    pub(crate) fn each_bucket(
        &self,
        trace: &StoredTrace,
        account: Account,
        ticks: Range<Tick>,
        visit: impl FnMut(Tick, &[Change]),
    ) -> Result<()> {
        trace.ledger(&self.db, account).each_bucket(ticks, visit)
    }

    /// Visits the stacks with these `ids`, which must not descend, each with its index in `ids`.
    pub(crate) fn each_stack(
        &self,
        trace: TraceId,
        ids: &[StackId],
        visit: impl FnMut(usize, &Stack) -> Result<()>,
    ) -> Result<()> {
        names::each_stack(&self.db, trace, ids, visit)
    }

    /// The same, for locations.
    pub(crate) fn each_location(
        &self,
        trace: TraceId,
        ids: &[LocationId],
        visit: impl FnMut(usize, Location) -> Result<()>,
    ) -> Result<()> {
        names::each_location(&self.db, trace, ids, visit)
    }
}
