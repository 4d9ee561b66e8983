//! The number by which a trace is known.

use std::fmt;
use std::num::ParseIntError;
use std::str::FromStr;

use rusqlite::types::{Assign, FromSql, FromSqlResult, ToSql, ValueRef};
use serde::{Deserialize, Serialize};

/// Numbers a trace within its store. A later trace has a larger ID, and no ID is used twice.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(transparent)]
pub struct TraceId(pub u32);

impl TraceId {
    /// The ID of the first trace in a new store.
    pub const FIRST: Self = Self(1);

    /// The ID of the trace that begins after this one.
    #[must_use]
    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

impl fmt::Display for TraceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for TraceId {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, ParseIntError> {
        text.parse().map(Self)
    }
}

impl ToSql for TraceId {
    fn to_sql(&self, parameter: Assign) -> rusqlite::Result<()> {
        self.0.to_sql(parameter)
    }
}

impl FromSql for TraceId {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        u32::column_result(value).map(Self)
    }
}
