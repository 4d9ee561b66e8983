//! Connects a reader to a store as it is found: being written, closed, left by a killed writer,
//! copied in part, or on media that cannot be written.

use std::fs::{File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::Path;

use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, OpenFlags};

use super::files::{Files, Log, log_path};
use super::schema;
use crate::{Error, Result};

/// A `Connection` is not `Sync`, so SQLite need not take a lock for each column that is read.
const READ_ONLY: OpenFlags =
    OpenFlags::SQLITE_OPEN_READ_ONLY.union(OpenFlags::SQLITE_OPEN_NO_MUTEX);

pub(super) struct Opened {
    pub(super) db: Connection,
    pub(super) has_writer: bool,
    /// What every report must say, if a part of the store is missing.
    pub(super) caveat: Option<String>,
}

/// Opens a store that some process is writing.
pub(super) fn beside_writer(path: &Path) -> Result<Opened> {
    let db = Connection::open_with_flags(schema::plain_name(path), READ_ONLY)?;
    schema::check(&db, path)?;
    Ok(Opened { db, has_writer: true, caveat: None })
}

pub(super) fn as_found(path: &Path) -> Result<Opened> {
    let unreadable = |error: io::Error| {
        let remedy = match error.kind() {
            ErrorKind::PermissionDenied => "Use sudo, or join the memtrace group",
            _ => "Name a recording, or a daemon's data directory",
        };
        Error::Unavailable(format!("cannot read {}: {error}. {remedy}", path.display()))
    };
    if !path.metadata().map_err(unreadable)?.is_file() {
        return Err(unreadable(io::Error::other("it is not a regular file")));
    }
    // SQLite looks for the log beside the file that a link leads to.
    let real = path.canonicalize().map_err(unreadable)?;
    let file = File::open(&real).map_err(unreadable)?;
    let has_writer = matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock));
    let files = (!has_writer).then(|| Files::of(&file, &real));
    // Closing the file later would drop the locks that SQLite holds on it.
    drop(file);
    let Some(files) = files.transpose().map_err(unreadable)? else { return beside_writer(path) };
    if let Some(cut) = files.cut() {
        return Err(Error::Unavailable(format!("{} is {cut}. Copy it again", path.display())));
    }
    let db = match files.log() {
        Log::Unneeded => Connection::open_with_flags(&real, READ_ONLY)?,
        Log::Present => with_log(&real)?,
        Log::Missing => return without_log(&real),
    };
    schema::check(&db, path)?;
    if files.lacks_pages() {
        schema::verify(&db)?;
    }
    Ok(Opened { db, has_writer: false, caveat: None })
}

/// SQLite indexes a log in a `-shm` file, which it cannot make on read-only media. A connection that
/// has the store to itself keeps the index in its own memory, and the `unix-none` VFS lets it believe
/// so without the write lock that would take.
fn with_log(path: &Path) -> Result<Connection> {
    let db = Connection::open_with_flags(path, READ_ONLY)?;
    let first_read = db.pragma_query_value(None, "user_version", |_| Ok(()));
    let code = first_read.err().and_then(|error| error.sqlite_error_code());
    if !matches!(code, Some(ErrorCode::CannotOpen | ErrorCode::ReadOnly)) {
        return Ok(db);
    }
    let db = Connection::open_with_flags_and_vfs(path, READ_ONLY, "unix-none")?;
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    db.pragma_update(None, "locking_mode", "EXCLUSIVE")?;
    Ok(db)
}

/// Reads the main file alone. As `immutable`, it needs no write access, and gets no new, empty log.
fn without_log(path: &Path) -> Result<Opened> {
    let name = percent_encode(path.as_os_str().as_encoded_bytes(), NON_ALPHANUMERIC);
    let uri = format!("file:{name}?immutable=1");
    let db = Connection::open_with_flags(uri, READ_ONLY | OpenFlags::SQLITE_OPEN_URI)?;
    schema::check(&db, path)?;
    let explain = |consequence: &str| {
        format!(
            "the store was not closed, and its log {} is missing or empty, so {consequence}. Copy \
             that file too, or make a copy with `memtrace export --format recording`",
            log_path(path).display()
        )
    };
    // The copy may have been made while the writer was moving its log into the main file.
    if schema::verify(&db).is_err() {
        return Err(Error::Unavailable(explain("the rest cannot be read")));
    }
    if !db.query_row("SELECT EXISTS (SELECT 1 FROM traces)", [], |row| row.get::<_, bool>(0))? {
        return Err(Error::Unavailable(explain("it holds no trace")));
    }
    let caveat = explain("it may lack its latest history and traces");
    Ok(Opened { db, has_writer: false, caveat: Some(caveat) })
}
