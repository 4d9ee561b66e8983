//! The rows of surveys and of their subjects.

use std::io::{Read, Write};
use std::ops::RangeInclusive;

use flate2::Compression;
use flate2::read::DeflateDecoder;
use flate2::write::DeflateEncoder;
use rusqlite::{Connection, params};

use crate::record::SurveyUpdate;
use crate::survey::{Subject, Survey};
use crate::time::UnixMs;
use crate::trace::{End, EndReason, TraceId};
use crate::{Error, Result};

/// Of the surveys that are at least this many times as old as they are far apart, only one is kept.
const AGE_PER_GAP: u64 = 8;
/// No survey that memtrace writes comes near this size, or has this many parts and rows.
const MAX_SURVEY_BYTES: u64 = 16 << 20;
const MAX_OBJECTS: usize = 100_000;

#[derive(Clone, Debug)]
pub(crate) struct StoredSubject {
    id: i64,
    pub(crate) subject: Subject,
}

/// When a survey was taken, and how much it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Entry {
    pub(crate) at_ms: UnixMs,
    pub(crate) detail: Detail,
}

/// The column `has_census` holds these numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Detail {
    Outline = 0,
    Census = 1,
    /// It is a scan of a heap.
    Blocks = 2,
}

impl Detail {
    fn of(survey: &Survey) -> Self {
        match survey.heap {
            Some(_) => Self::Blocks,
            None if survey.has_census() => Self::Census,
            None => Self::Outline,
        }
    }

    fn numbered(number: u8) -> Self {
        match number {
            0 => Self::Outline,
            2 => Self::Blocks,
            _ => Self::Census,
        }
    }
}

impl StoredSubject {
    /// Loads all subjects, oldest first. Unless the store `has_writer`, each cgroup has ended.
    pub(super) fn load(db: &Connection, has_writer: bool) -> Result<Vec<Self>> {
        let mut select =
            db.prepare("SELECT id, description, ended_ms, last_ms FROM subjects ORDER BY id")?;
        let rows = select.query_and_then([], |row| {
            let mut subject: Subject = serde_json::from_str(&row.get::<_, String>(1)?)?;
            let ended_ms =
                row.get::<_, Option<UnixMs>>(2)?.or((!has_writer).then_some(row.get(3)?));
            subject.end =
                subject.end.or(ended_ms.map(|at_ms| End { at_ms, reason: EndReason::Detached }));
            Ok(Self { id: row.get(0)?, subject })
        })?;
        rows.collect()
    }

    pub(super) fn entries(&self, db: &Connection) -> Result<Vec<Entry>> {
        entries(db, self.id)
    }

    /// Returns one survey, and about how much memory that takes.
    pub(super) fn survey(&self, db: &Connection, at_ms: UnixMs) -> Result<(Survey, usize)> {
        let mut select =
            db.prepare_cached("SELECT survey FROM surveys WHERE subject = ? AND at_ms = ?")?;
        let packed: Vec<u8> = select.query_row(params![self.id, at_ms], |row| row.get(0))?;
        let mut text = Vec::new();
        let mut decoder = DeflateDecoder::new(&packed[..]).take(MAX_SURVEY_BYTES);
        decoder.read_to_end(&mut text).map_err(Error::damaged)?;
        if text.iter().filter(|&&byte| byte == b'{').count() > MAX_OBJECTS {
            return Err(Error::damaged("a survey has too many parts"));
        }
        Ok((serde_json::from_slice(&text)?, 4 * text.len()))
    }
}

fn entries(db: &Connection, subject: i64) -> Result<Vec<Entry>> {
    let mut select = db
        .prepare_cached("SELECT at_ms, has_census FROM surveys WHERE subject = ? ORDER BY at_ms")?;
    let rows = select.query_map([subject], |row| {
        Ok(Entry { at_ms: row.get(0)?, detail: Detail::numbered(row.get(1)?) })
    })?;
    Ok(rows.collect::<Result<_, _>>()?)
}

/// Compresses surveys. One is kept for many, since setting up its tables costs more than a survey does.
pub(super) struct Packer(DeflateEncoder<Vec<u8>>);

impl Packer {
    pub(super) fn new() -> Self {
        Self(DeflateEncoder::new(Vec::new(), Compression::default()))
    }

    fn pack(&mut self, survey: &Survey) -> Result<Vec<u8>> {
        self.0.write_all(&serde_json::to_vec(survey)?).map_err(Error::damaged)?;
        self.0.reset(Vec::new()).map_err(Error::damaged)
    }
}

/// Saves an update. Returns the ID of its subject.
pub(super) fn save(
    db: &Connection,
    packer: &mut Packer,
    SurveyUpdate { subject, survey }: &SurveyUpdate,
) -> Result<i64> {
    let key = match (subject.trace, subject.pid) {
        (Some(id), _) => format!("trace {id}"),
        (None, Some(pid)) => format!("process {} {pid}", subject.started_ms),
        (None, None) => format!(
            "cgroup {} {}",
            subject.started_ms,
            subject.cgroup.as_deref().unwrap_or_default()
        ),
    };
    let last_ms = survey.as_ref().map_or(subject.started_ms, |survey| survey.at_ms);
    let row = params![
        key,
        subject.trace,
        subject.end.map(|end| end.at_ms),
        last_ms,
        serde_json::to_string(subject)?
    ];
    let mut upsert = db.prepare_cached(
        "INSERT INTO subjects VALUES (NULL, ?1, ?2, ?3, ?4, ?5) ON CONFLICT (key)
         DO UPDATE SET ended_ms = ?3, last_ms = max(last_ms, ?4), description = ?5 RETURNING id",
    )?;
    let id: i64 = upsert.query_row(row, |row| row.get(0))?;
    if let Some(survey) = survey {
        let mut insert = db.prepare_cached("REPLACE INTO surveys VALUES (?, ?, ?, ?)")?;
        insert.execute(params![
            id,
            survey.at_ms,
            Detail::of(survey) as u8,
            packer.pack(survey)?
        ])?;
    }
    Ok(id)
}

fn remove(db: &Connection, subject: i64, times: RangeInclusive<UnixMs>) -> Result<()> {
    let mut delete =
        db.prepare_cached("DELETE FROM surveys WHERE subject = ? AND at_ms BETWEEN ? AND ?")?;
    Ok(delete.execute(params![subject, times.start(), times.end()]).map(drop)?)
}

/// The surveys that age has made needless. The first stays, since growth is counted from it. Of the
/// others in one period the last stays, or the last of those that have the most detail.
fn needless(entries: &[Entry]) -> Vec<UnixMs> {
    let [_, middle @ .., newest] = entries else { return Vec::new() };
    let period = |entry: &Entry| {
        let seconds = (newest.at_ms - entry.at_ms) / 1000 / AGE_PER_GAP;
        seconds.checked_ilog2().map(|power| (power, (entry.at_ms / 1000) >> power))
    };
    let periods = middle.chunk_by(|a, b| period(a).is_some() && period(a) == period(b));
    let others = periods.flat_map(|entries| {
        let kept = entries.iter().max_by_key(|entry| entry.detail);
        entries.iter().filter(move |&entry| Some(entry) != kept)
    });
    others.map(|entry| entry.at_ms).collect()
}

/// Thins a subject's surveys out with age, and drops those before `oldest`. Its newest always stays.
pub(super) fn age(db: &Connection, subject: i64, oldest: UnixMs) -> Result<()> {
    let entries = entries(db, subject)?;
    let newest = entries.last().map_or(0, |entry| entry.at_ms);
    remove(db, subject, 0..=oldest.min(newest).saturating_sub(1))?;
    needless(&entries).into_iter().try_for_each(|at_ms| remove(db, subject, at_ms..=at_ms))
}

/// Drops every other survey of each subject that has more than `kept`. Returns whether any had.
pub(super) fn halve(db: &Connection, kept: usize) -> Result<bool> {
    let mut select =
        db.prepare_cached("SELECT subject FROM surveys GROUP BY subject HAVING count(*) > ?")?;
    let subjects: Vec<i64> =
        select.query_map([kept], |row| row.get(0))?.collect::<Result<_, _>>()?;
    for &subject in &subjects {
        for entry in entries(db, subject)?.into_iter().rev().skip(1).step_by(2) {
            remove(db, subject, entry.at_ms..=entry.at_ms)?;
        }
    }
    Ok(!subjects.is_empty())
}

/// Ends, at its last survey, each cgroup that an earlier writer left open.
pub(super) fn end_open_cgroups(db: &Connection) -> Result<()> {
    Ok(db.execute_batch(
        "UPDATE subjects SET ended_ms = last_ms WHERE ended_ms IS NULL AND trace IS NULL",
    )?)
}

fn delete_where(db: &Connection, condition: &str, values: &[&dyn rusqlite::ToSql]) -> Result<bool> {
    let mut delete = db.prepare_cached(&format!(
        "DELETE FROM subjects WHERE id = (SELECT id FROM subjects WHERE {condition}) RETURNING id"
    ))?;
    let deleted: Vec<i64> =
        delete.query_map(values, |row| row.get(0))?.collect::<Result<_, _>>()?;
    deleted.iter().try_for_each(|&subject| remove(db, subject, 0..=i64::MAX as UnixMs))?;
    Ok(!deleted.is_empty())
}

pub(super) fn delete_of_trace(db: &Connection, trace: TraceId) -> Result<()> {
    delete_where(db, "key = 'trace ' || ?", params![trace]).map(drop)
}

/// Deletes the cgroup that ended first, if that was before `moment`. Returns whether there was one.
pub(super) fn delete_first_ended(
    db: &Connection,
    moment: UnixMs,
    spare_killed: bool,
) -> Result<bool> {
    let condition = format!(
        "trace IS NULL AND ended_ms < ? AND NOT (? AND {}) ORDER BY ended_ms LIMIT 1",
        super::traces::OOM_KILLED
    );
    delete_where(db, &condition, params![moment, spare_killed])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_day_of_surveys_thins_to_a_few_that_keep_the_first_the_latest_and_censuses() {
        let mut kept: Vec<Entry> = Vec::new();
        for second in (0..86_400).step_by(2) {
            kept.push(Entry {
                at_ms: 1_800_000_000_000 + second * 1000,
                detail: if second % 100 == 50 { Detail::Census } else { Detail::Outline },
            });
            let needless = needless(&kept);
            kept.retain(|entry| !needless.contains(&entry.at_ms));
        }
        let age = |entry: &Entry| (kept[kept.len() - 1].at_ms - entry.at_ms) / 1000;
        assert!(kept.len() < 150 && age(&kept[0]) == 86_398, "{}", kept.len());
        assert!(kept.array_windows().all(|[old, new]| age(old) - age(new) <= 2 + age(old) / 3));
        let mut old = kept[1..].iter().filter(|entry| age(entry) > 2048);
        assert!(old.all(|entry| entry.detail == Detail::Census));
    }
}
