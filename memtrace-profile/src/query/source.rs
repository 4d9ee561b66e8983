//! The one interface through which a store and a daemon both answer queries.

use std::fs::File;

use super::filter::Filter;
use super::question::{Query, SurveyQuery};
use crate::Result;
use crate::profile::{Profile, Slice};
use crate::survey::Series;
use crate::trace::{Summary, Timeline};

/// Anything that holds history: a store on this machine, or a daemon at the other end of a socket.
pub trait Source {
    /// Every trace that matches, live or ended, oldest first.
    fn status(&self, filter: &Filter) -> Result<Vec<Summary>>;

    /// The value of the query's metric for each stack.
    fn profile(&self, query: &Query) -> Result<Profile>;

    /// Like [`Self::profile`], but a sample whose history is not wanted may come without it. Histories
    /// are most of a profile's memory, and few of them look like a leak.
    fn sifted_profile(&self, query: &Query, _is_wanted: fn(&[Slice]) -> bool) -> Result<Profile> {
        self.profile(query)
    }

    /// One profile for each of [`Metric::HEAP`](crate::profile::Metric::HEAP), in that order. All four
    /// cover the same traces and window, as of one moment. The query's own metric only decides which
    /// moment is the peak.
    fn heap_profiles(&self, query: &Query) -> Result<Vec<Profile>>;

    /// Each covered trace's points from `since` to `until`.
    fn timelines(&self, query: &Query) -> Result<Vec<Timeline>>;

    /// The surveys that answer the question. There are none in what an older memtrace stored.
    fn surveys(&self, question: &SurveyQuery) -> Result<Vec<Series>>;

    /// A recording of what the query covers, in a file that has no name.
    fn recording(&self, query: &Query) -> Result<File>;
}
