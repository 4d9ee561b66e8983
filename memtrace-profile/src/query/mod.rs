//! Questions, and the one interface through which a store and a daemon both answer them.

mod choose;
mod frames;
mod history;
mod plan;
mod rows;
mod selection;
mod sum;

use std::fs::File;
use std::str::FromStr;

use crate::Result;
use crate::profile::{Metric, Profile};
use crate::store::Reader;
use crate::time::{self, Time};
use crate::trace::{Summary, Timeline, TraceId};
pub use choose::globs;
pub use frames::{NamedStack, Names};
use plan::Plan;
pub use selection::Selection;

/// Which traces are of interest. A trace must match one value of each list that is not empty.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Filter {
    pub pids: Vec<u32>,
    /// Globs, for the process's name or its executable's.
    pub names: Vec<String>,
    /// Prefixes of container IDs, or the names that pods give their containers.
    pub containers: Vec<String>,
    /// Globs.
    pub pods: Vec<String>,
    pub namespaces: Vec<String>,
    pub trace: Option<TraceId>,
}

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
}

pub trait Source {
    /// Every trace that matches, live or ended, oldest first.
    fn status(&self, filter: &Filter) -> Result<Vec<Summary>>;
    fn profile(&self, query: &Query) -> Result<Profile>;
    /// Each covered trace's points from `since` to `until`.
    fn timelines(&self, query: &Query) -> Result<Vec<Timeline>>;

    /// A recording of what the query covers, in a file that has no name.
    fn recording(&self, query: &Query) -> Result<File>;
}

impl Source for Reader {
    fn status(&self, filter: &Filter) -> Result<Vec<Summary>> {
        let matcher = filter.matcher()?;
        let traces = self
            .snapshot()?
            .traces(filter.trace)?
            .into_iter()
            .filter(|stored| matcher(&stored.trace));
        Ok(traces.map(|stored| Summary { trace: stored.trace, totals: stored.totals }).collect())
    }

    fn profile(&self, query: &Query) -> Result<Profile> {
        let store = self.snapshot()?;
        sum::profile(&store, Plan::new(&store, query, time::now())?, query)
    }

    fn recording(&self, query: &Query) -> Result<File> {
        let store = self.snapshot()?;
        store.excerpt(&Plan::new(&store, query, time::now())?.parts)
    }

    fn timelines(&self, query: &Query) -> Result<Vec<Timeline>> {
        let store = self.snapshot()?;
        let parts = Plan::new(&store, query, time::now())?.parts.into_iter();
        parts
            .map(|(stored, window)| {
                let points = store.points(&stored, window.since..window.until)?;
                Ok(Timeline { trace: stored.trace, points })
            })
            .collect()
    }
}
