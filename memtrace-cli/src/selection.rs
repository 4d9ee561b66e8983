//! The options that every report shares: which of the data is wanted.

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};

use memtrace_profile::Source;
use memtrace_profile::profile::{Metric, Profile};
use memtrace_profile::query::{self, At, Filter, Query};

use memtrace_profile::time::Time;
use memtrace_profile::trace::TraceId;
use regex::Regex;

use crate::origin::Origin;

#[derive(clap::Args)]
#[command(next_help_heading = "Selection")]
pub(crate) struct Traces {
    /// Only this process; may be repeated
    #[arg(long, value_name = "PID", value_delimiter = ',')]
    pid: Vec<u32>,
    /// Only processes whose name, or whose executable's, matches
    #[arg(long, value_name = "GLOB")]
    name: Vec<String>,
    /// Only the container whose ID starts like this, or that has this name in its pod
    #[arg(long, value_name = "ID|NAME")]
    container: Vec<String>,
    /// Only pods whose name matches
    #[arg(long, value_name = "GLOB")]
    pod: Vec<String>,
    /// Only pods in this namespace
    #[arg(long, value_name = "NAME")]
    namespace: Vec<String>,
    /// Only this trace, as `memtrace status` numbers them
    #[arg(long, value_name = "ID")]
    trace: Option<TraceId>,
}

impl Traces {
    pub(crate) fn filter(&self) -> Filter {
        Filter {
            pids: self.pid.clone(),
            names: self.name.clone(),
            containers: self.container.clone(),
            pods: self.pod.clone(),
            namespaces: self.namespace.clone(),
            trace: self.trace,
        }
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Selection")]
pub(crate) struct Selection {
    /// What to measure [default: inuse_space, and for `leaks` everything]
    #[arg(long, value_parser = metrics())]
    metric: Option<Metric>,
    /// Only what was allocated from this time on: 10m, 14:05, RFC 3339 or @UNIX_SECONDS
    #[arg(long, value_name = "TIME")]
    since: Option<Time>,
    /// Only what was allocated before this time [default: --at]
    #[arg(long, value_name = "TIME")]
    until: Option<Time>,
    /// As things stood at this time [default: now, or the end]
    #[arg(long, value_name = "TIME|peak")]
    at: Option<At>,
    /// Take the last trace to end, even if a successor lives
    #[arg(long)]
    previous: bool,
    /// Only stacks with a frame that matches
    #[arg(long, value_name = "REGEX")]
    focus: Option<Regex>,
    /// Only stacks with no frame that matches
    #[arg(long, value_name = "REGEX")]
    ignore: Option<Regex>,
    /// Show CPython's own C frames among the Python ones, as an export always does
    #[arg(long)]
    interpreter_frames: bool,
    #[command(flatten)]
    traces: Traces,
    #[command(flatten)]
    pub(crate) origin: Origin,
}

fn metrics() -> impl TypedValueParser<Value = Metric> {
    PossibleValuesParser::new(Metric::ALL.map(Metric::name)).try_map(|name| name.parse::<Metric>())
}

impl Selection {
    pub(crate) fn chosen(&self) -> query::Selection {
        let Self { metric, since, until, at, previous, .. } = *self;
        let (metric, filter) = (metric.unwrap_or_default(), self.traces.filter());
        let query = Query { metric, filter, previous, since, until, at, ..Query::default() };
        let (focus, ignore) = (self.focus.clone(), self.ignore.clone());
        query::Selection { query, focus, ignore, shows_interpreter: self.interpreter_frames }
    }

    pub(crate) fn has_metric(&self) -> bool {
        self.metric.is_some()
    }

    pub(crate) fn open(&self) -> Result<(query::Selection, Box<dyn Source>)> {
        Ok((self.chosen(), self.origin.open()?))
    }

    /// The profile for a picture or a table.
    pub(crate) fn profile(&self) -> Result<Profile> {
        Ok(self.chosen().shown_profile(&*self.origin.open()?)?)
    }
}
