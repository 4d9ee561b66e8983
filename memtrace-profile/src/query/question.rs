//! What can be asked of history: a metric, of some traces, over a window of time.

use std::fmt;
use std::str::FromStr;

use super::filter::Filter;
use crate::profile::Metric;
use crate::time::Time;

/// The moment as of which a query is answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum At {
    Time(Time),
    /// The tick with the largest total.
    Peak,
}

impl FromStr for At {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text == "peak" { Ok(Self::Peak) } else { text.parse().map(Self::Time) }
    }
}

impl fmt::Display for At {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Time(time) => time.fmt(f),
            Self::Peak => f.write_str("peak"),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Query {
    pub metric: Metric,
    pub filter: Filter,
    /// Take the last trace to end, even if a successor lives.
    pub previous: bool,
    pub since: Option<Time>,
    pub until: Option<Time>,
    pub at: Option<At>,
    /// Give each sample its history.
    pub with_history: bool,
    /// Make a recording of format 1, which has no surveys, for a client that reads no other.
    pub without_surveys: bool,
}

/// A question about stored surveys. Its query chooses the subjects and the window.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SurveyQuery {
    pub query: Query,
    /// Only cgroups at or below this one.
    pub cgroup: Option<String>,
    pub scope: Scope,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Scope {
    /// The selected processes if any are named, and otherwise the cgroups and the processes outside
    /// those. Each has its last survey, its last with a census, and with `since` its first.
    #[default]
    Roots,
    /// The covered traces and their cgroups, each with all its surveys in the window.
    Traces,
    /// The same, and the selected cgroups that have no such trace.
    Everything,
    /// The selected processes whose heaps have been scanned, traced or not. Each has its last scan.
    Heaps,
}

/// Asks for a new scan of the heap of one process.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ScanRequest {
    /// Of the processes that match, the largest is scanned.
    pub filter: Filter,
    /// Whether to follow the pointers, and find what is lost and who holds the rest.
    pub with_holders: bool,
    /// The most memory that the scan may take for itself.
    pub max_bytes: Option<u64>,
}
