//! Where a store is kept, its tables, and the marks by which it is known.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use rusqlite::Connection;

use crate::{Error, Result};

/// Where a daemon keeps its history, unless told otherwise.
pub const DEFAULT_DATA_DIR: &str = "/var/lib/memtrace";
/// The store's name inside a data directory.
pub const FILE_NAME: &str = "history.memtrace";

/// "MTRC", in SQLite's header.
const APPLICATION_ID: i32 = 0x4d54_5243;
const FORMAT_VERSION: i32 = 2;
/// This format is the same, but has no surveys.
const FIRST_VERSION: i32 = 1;

const TABLES: &str = "
    CREATE TABLE store (is_recording INTEGER NOT NULL, last_trace INTEGER NOT NULL);
    CREATE TABLE traces (
        id INTEGER PRIMARY KEY, ended_ms INTEGER, horizon INTEGER NOT NULL, aged_to INTEGER NOT NULL,
        description TEXT NOT NULL, totals TEXT NOT NULL);
    CREATE INDEX traces_by_end ON traces (ended_ms);
    CREATE TABLE locations (
        trace INTEGER, id INTEGER, location TEXT NOT NULL,
        PRIMARY KEY (trace, id)) WITHOUT ROWID;
    CREATE TABLE stacks (
        trace INTEGER, id INTEGER, cut TEXT, locations BLOB NOT NULL,
        PRIMARY KEY (trace, id)) WITHOUT ROWID;
    CREATE TABLE points (
        trace INTEGER, start INTEGER, point TEXT NOT NULL,
        PRIMARY KEY (trace, start)) WITHOUT ROWID;
    CREATE TABLE buckets (
        trace INTEGER, account INTEGER, tick INTEGER, changes BLOB NOT NULL,
        UNIQUE (trace, account, tick));
    CREATE TABLE checkpoints (
        trace INTEGER, account INTEGER, tick INTEGER, changes BLOB NOT NULL,
        UNIQUE (trace, account, tick));
";

/// What format 2 adds.
const SURVEY_TABLES: &str = "
    CREATE TABLE subjects (
        id INTEGER PRIMARY KEY, key TEXT NOT NULL UNIQUE, trace INTEGER, ended_ms INTEGER,
        last_ms INTEGER NOT NULL, description TEXT NOT NULL);
    CREATE INDEX subjects_by_end ON subjects (ended_ms);
    CREATE TABLE surveys (
        subject INTEGER, at_ms INTEGER, has_census INTEGER NOT NULL, survey BLOB NOT NULL,
        UNIQUE (subject, at_ms));
";

/// The tables that have a `trace` column.
pub(super) const PER_TRACE: [&str; 5] = ["locations", "stacks", "points", "buckets", "checkpoints"];

/// The same path in a form that SQLite cannot take for a URI, as it would `file:a.memtrace`.
pub(super) fn plain_name(path: &Path) -> PathBuf {
    Path::new(".").join(path)
}

/// Makes a store of the first format, which [`migrate`] brings up to date.
pub(super) fn create(db: &Connection, is_recording: bool) -> Result<()> {
    Ok(db.execute_batch(&format!(
        "PRAGMA auto_vacuum = FULL;
         BEGIN;
         PRAGMA application_id = {APPLICATION_ID};
         PRAGMA user_version = {FIRST_VERSION};
         {TABLES}
         INSERT INTO store VALUES ({is_recording}, 0);
         COMMIT;"
    ))?)
}

/// Whether the store's format has the tables for surveys.
pub(super) fn has_surveys(db: &Connection) -> Result<bool> {
    Ok(db.pragma_query_value(None, "user_version", |row| row.get::<_, i32>(0))? != FIRST_VERSION)
}

/// Brings a store to the present format. That is one transaction, which rewrites nothing that is stored.
pub(super) fn migrate(db: &Connection) -> Result<()> {
    if !has_surveys(db)? {
        db.execute_batch(&format!(
            "BEGIN; {SURVEY_TABLES} PRAGMA user_version = {FORMAT_VERSION}; COMMIT;"
        ))?;
    }
    Ok(())
}

pub(super) fn check(db: &Connection, path: &Path) -> Result<()> {
    let pragma = |name| db.pragma_query_value(None, name, |row| row.get::<_, i32>(0));
    let path = path.display();
    match pragma("application_id") {
        Ok(APPLICATION_ID) => {}
        Err(error) if error.sqlite_error_code() != Some(rusqlite::ErrorCode::NotADatabase) => {
            return Err(error.into());
        }
        _ => {
            return Err(Error::Unavailable(format!(
                "{path} is not a memtrace recording. If it is compressed or in an archive, unpack \
                 it first. Otherwise make one with `memtrace record`"
            )));
        }
    }
    match pragma("user_version")? {
        FIRST_VERSION..=FORMAT_VERSION => Ok(()),
        version => Err(Error::Unavailable(format!(
            "{path} has format version {version}, and this memtrace reads up to version \
             {FORMAT_VERSION}. Use a newer memtrace"
        ))),
    }
}

/// Reads every page, so that a writer does not add to a store that is damaged.
pub(super) fn verify(db: &Connection) -> Result<()> {
    match db.query_row("PRAGMA quick_check(1)", [], |row| row.get::<_, String>(0))? {
        verdict if verdict == "ok" => Ok(()),
        verdict => Err(Error::damaged(verdict.lines().last().unwrap_or_default())),
    }
}

/// Whether the file at `path` is a recording or a daemon's history.
pub fn is_store(path: &Path) -> bool {
    let mut header = [0; 72];
    path.is_file()
        && File::open(path).and_then(|mut file| file.read_exact(&mut header)).is_ok()
        && header.ends_with(&APPLICATION_ID.to_be_bytes())
}
