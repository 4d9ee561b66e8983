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
}

impl Error {
    pub(crate) fn damaged(what: impl std::fmt::Display) -> Self {
        Self::Unavailable(format!("the store is damaged ({what}). Move it aside, or use a copy"))
    }
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        use rusqlite::ErrorCode::{DatabaseCorrupt, DiskFull};
        match error.sqlite_error_code() {
            Some(DatabaseCorrupt) => Self::damaged(error),
            Some(DiskFull) => Self::Unavailable(
                "the store's disk is full. Make room, or keep the store elsewhere".to_owned(),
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
