//! The ways in which storing and asking fail, as far as callers tell them apart.

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The question makes no sense.
    #[error("{0}")]
    Invalid(String),
    /// No trace answers the question.
    #[error("{0}")]
    NotCovered(String),
    /// The store or the daemon cannot be used.
    #[error("{0}")]
    Unavailable(String),
    /// The store's file does not hold what was written to it.
    #[error("the store is damaged ({0}). Move it aside, or use a copy")]
    Damaged(String),
}

impl Error {
    pub fn no_temporary_file(error: std::io::Error) -> Self {
        Self::Unavailable(format!(
            "cannot write a temporary file: {error}. Set TMPDIR to a writable directory with free \
             space"
        ))
    }

    pub(crate) fn damaged(what: impl std::fmt::Display) -> Self {
        Self::Damaged(what.to_string())
    }
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        use rusqlite::ErrorCode::{DatabaseCorrupt, DiskFull, NotADatabase};
        match error.sqlite_error_code() {
            Some(DatabaseCorrupt | NotADatabase) => Self::damaged(error),
            Some(DiskFull) => Self::Unavailable(
                "the store's disk is full. Free some space, or choose another disk with --data-dir \
                 (memtraced) or -o (memtrace)"
                    .to_owned(),
            ),
            _ => Self::Unavailable(format!("cannot use the store: {error}")),
        }
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::damaged(error)
    }
}
