//! The rows of traces and of their points.

use std::ops::Range;

use rusqlite::{Connection, OptionalExtension, params};

use super::grid::Grid;
use super::ledger::Ledger;
use super::{schema, surveys};
use crate::Result;
use crate::record::Account;
use crate::time::{Tick, UnixMs, start_of};
use crate::trace::{End, EndReason, Point, Trace, TraceId};

/// The SQL condition that holds for a trace that the OOM killer ended.
pub(super) const OOM_KILLED: &str = "(description ->> '$.end.reason' IS 'oom_killed')";

/// What a process has in common with its earlier and later lives: its container, and its name.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct Lineage<'a> {
    container: [Option<&'a str>; 3],
    name: &'a str,
}

#[derive(Clone, Debug)]
pub(crate) struct StoredTrace {
    pub(crate) trace: Trace,
    pub(crate) totals: Point,
    pub(crate) horizon: Tick,
    /// In an excerpt, the tick as of which the periods had merged; otherwise 0.
    pub(crate) aged_to: Tick,
}

impl StoredTrace {
    pub(crate) fn grid(&self) -> Grid {
        Grid { last: (self.totals.end - 1).max(self.aged_to), horizon: self.horizon }
    }

    pub(crate) fn lineage(&self) -> Lineage<'_> {
        let container = match &self.trace.pod {
            // A pod's container has a new ID each time that it restarts.
            Some(pod) => [&pod.namespace, &pod.name, &pod.container].map(|it| Some(it.as_str())),
            None => [self.trace.container.as_deref(), None, None],
        };
        Lineage { container, name: &self.trace.name }
    }

    pub(super) fn ledger<'a>(&self, db: &'a Connection, account: Account) -> Ledger<'a> {
        Ledger { db, trace: self.trace.id, account }
    }

    /// Ends, at its last stored tick, a trace that a dead tracer left open.
    pub(super) fn abandon(&mut self) {
        let at_ms = start_of(self.totals.end);
        self.trace.end.get_or_insert(End { at_ms, reason: EndReason::Lost });
    }

    /// Loads the traces for which the SQL `condition` holds, oldest first.
    pub(super) fn load(db: &Connection, condition: &str) -> Result<Vec<Self>> {
        let sql = format!(
            "SELECT description, totals, horizon, aged_to FROM traces WHERE {condition} ORDER BY id"
        );
        let mut select = db.prepare_cached(&sql)?;
        let rows = select.query_and_then([], |row| {
            let mut trace: Trace = serde_json::from_str(&row.get::<_, String>(0)?)?;
            let totals: Point = serde_json::from_str(&row.get::<_, String>(1)?)?;
            // A tracer that is late in ending a tick files a trace's first blocks in the second before
            // its start. A window from the start that is printed must hold them.
            trace.started_ms = trace.started_ms.min(start_of(totals.start + 1) - 1);
            Ok(Self { trace, totals, horizon: row.get(2)?, aged_to: row.get(3)? })
        })?;
        rows.collect()
    }

    pub(super) fn save(&self, db: &Connection) -> Result<()> {
        db.prepare_cached("REPLACE INTO traces VALUES (?, ?, ?, ?, ?, ?)")?.execute(params![
            self.trace.id,
            self.trace.end.map(|end| end.at_ms),
            self.horizon,
            self.aged_to,
            serde_json::to_string(&self.trace)?,
            serde_json::to_string(&self.totals)?,
        ])?;
        Ok(())
    }

    pub(super) fn save_totals(&self, db: &Connection) -> Result<()> {
        let mut update = db.prepare_cached("UPDATE traces SET totals = ? WHERE id = ?")?;
        update.execute(params![serde_json::to_string(&self.totals)?, self.trace.id])?;
        Ok(())
    }

    /// The points that start within `ticks`, one for each period of the grid.
    pub(super) fn points(&self, db: &Connection, ticks: Range<Tick>) -> Result<Vec<Point>> {
        let mut select = db.prepare_cached(
            "SELECT point FROM points WHERE trace = ? AND start >= ? AND start < ? ORDER BY start",
        )?;
        let mut rows = select.query((self.trace.id, ticks.start, ticks.end))?;
        let (mut points, grid) = (Vec::<Point>::new(), self.grid());
        while let Some(row) = rows.next()? {
            let point: Point = serde_json::from_str(&row.get::<_, String>(0)?)?;
            match points.last_mut() {
                Some(last) if grid.floor(last.start) == grid.floor(point.start) => {
                    last.extend(&point)
                }
                _ => points.push(point),
            }
        }
        Ok(points)
    }

    pub(super) fn point_starts(&self, db: &Connection) -> Result<Vec<Tick>> {
        let mut select =
            db.prepare_cached("SELECT start FROM points WHERE trace = ? ORDER BY start")?;
        Ok(select.query_map([self.trace.id], |row| row.get(0))?.collect::<Result<_, _>>()?)
    }

    /// Makes one point of a period: of those that it holds already, and of `latest`.
    pub(super) fn merge_points(
        &self,
        db: &Connection,
        period: Range<Tick>,
        latest: Option<&Point>,
    ) -> Result<()> {
        let mut points = self.points(db, period.clone())?.into_iter().chain(latest.cloned());
        let Some(mut merged) = points.next() else {
            return Ok(());
        };
        points.for_each(|point| merged.extend(&point));
        db.prepare_cached("DELETE FROM points WHERE trace = ? AND start >= ? AND start < ?")?
            .execute((self.trace.id, period.start, period.end))?;
        self.add_point(db, &merged)
    }

    pub(super) fn add_point(&self, db: &Connection, point: &Point) -> Result<()> {
        let mut insert = db.prepare_cached("INSERT INTO points VALUES (?, ?, ?)")?;
        insert.execute(params![self.trace.id, point.start, serde_json::to_string(point)?])?;
        Ok(())
    }
}

/// The trace that ended first, if that was before `moment`.
pub(super) fn first_ended(
    db: &Connection,
    moment: UnixMs,
    spare_killed: bool,
) -> Result<Option<TraceId>> {
    let mut select = db.prepare_cached(&format!(
        "SELECT id FROM traces WHERE ended_ms < ? AND NOT (? AND {OOM_KILLED})
         ORDER BY ended_ms LIMIT 1"
    ))?;
    Ok(select.query_row(params![moment, spare_killed], |row| row.get(0)).optional()?)
}

pub(super) fn delete(db: &Connection, trace: TraceId) -> Result<()> {
    for table in schema::PER_TRACE {
        db.prepare_cached(&format!("DELETE FROM {table} WHERE trace = ?"))?.execute([trace])?;
    }
    surveys::delete_of_trace(db, trace)?;
    db.prepare_cached("DELETE FROM traces WHERE id = ?")?.execute([trace])?;
    Ok(())
}
