//! The tick, which is the smallest unit of history.

use std::ops::{Add, Sub};

use rusqlite::types::{Assign, FromSql, FromSqlResult, ToSql, ValueRef};
use serde::{Deserialize, Serialize};

use super::moment::UnixMs;

/// One second of history, numbered from the Unix epoch.
///
/// A length of time is a plain `u32` of seconds. Adding or subtracting one stops at [`Tick::MAX`] or
/// [`Tick::MIN`], because ticks also come from files and clients, which may give any number.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(transparent)]
pub struct Tick(pub u32);

impl Tick {
    pub const MIN: Self = Self(0);
    pub const MAX: Self = Self(u32::MAX);

    /// The seconds from `earlier` to this tick, or 0 if `earlier` is in fact later.
    #[inline]
    pub fn since(self, earlier: Self) -> u32 {
        self.0.saturating_sub(earlier.0)
    }

    /// Whether a whole number of `seconds` fits between the epoch and this tick.
    pub fn is_multiple_of(self, seconds: u32) -> bool {
        self.0.is_multiple_of(seconds)
    }

    /// The last multiple of `seconds` that is not after this tick.
    #[must_use]
    pub fn round_down(self, seconds: u32) -> Self {
        self - self.0 % seconds
    }
}

impl Add<u32> for Tick {
    type Output = Self;

    #[inline]
    fn add(self, seconds: u32) -> Self {
        Self(self.0.saturating_add(seconds))
    }
}

impl Sub<u32> for Tick {
    type Output = Self;

    #[inline]
    fn sub(self, seconds: u32) -> Self {
        Self(self.0.saturating_sub(seconds))
    }
}

impl ToSql for Tick {
    fn to_sql(&self, parameter: Assign) -> rusqlite::Result<()> {
        self.0.to_sql(parameter)
    }
}

impl FromSql for Tick {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        u32::column_result(value).map(Self)
    }
}

/// The tick that holds a moment.
pub fn tick_of(moment: UnixMs) -> Tick {
    (moment / 1000).try_into().map_or(Tick::MAX, Tick)
}

/// The moment at which a tick begins.
pub fn start_of(tick: Tick) -> UnixMs {
    UnixMs::from(tick.0) * 1000
}
