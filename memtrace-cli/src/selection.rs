//! The options that every report shares: which of the data is wanted.

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};

use memtrace_profile::Source;
use memtrace_profile::profile::{Metric, Profile};
use memtrace_profile::query::{self, At, Filter, Query};
use memtrace_profile::render::notes::Notes;
use memtrace_profile::time::Time;
use memtrace_profile::trace::TraceId;
use regex::Regex;

use crate::origin::Origin;
use crate::progress::Progress;

#[derive(clap::Args)]
#[command(next_help_heading = "Selection")]
pub(crate) struct Traces {
    /// Only this process. May be repeated
    #[arg(long, value_name = "PID", value_delimiter = ',')]
    pid: Vec<u32>,
    /// Only processes whose name or executable matches this pattern, such as 'redis*'
    #[arg(long, value_name = "GLOB")]
    name: Vec<String>,
    /// Only this container: the start of its ID, or its name in its pod
    #[arg(long, value_name = "ID|NAME")]
    container: Vec<String>,
    /// Only pods whose name matches this pattern, such as 'web-*'
    #[arg(long, value_name = "GLOB")]
    pod: Vec<String>,
    /// Only pods in this Kubernetes namespace
    #[arg(long, value_name = "NAME")]
    namespace: Vec<String>,
    /// Only this trace, which is one run of one process. `memtrace status` lists the IDs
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
    ///
    /// inuse_space and inuse_objects are the bytes and the blocks that were allocated and not freed. alloc_space
    /// and alloc_objects include the freed ones. mapped_space is memory from mmap, and cpu is CPU time.
    #[arg(long, value_parser = metrics())]
    metric: Option<Metric>,
    /// Only memory that was allocated after this time: 10m (ago), 14:05, RFC 3339 or @UNIX_SECONDS
    #[arg(long, value_name = "TIME")]
    since: Option<Time>,
    /// Only memory that was allocated before this time [default: the time of --at]
    #[arg(long, value_name = "TIME")]
    until: Option<Time>,
    /// Show the memory as it was at this time, or at its largest [default: now, or when tracing ended]
    #[arg(long, value_name = "TIME|peak")]
    at: Option<At>,
    /// Show the process that ended last, such as one that was OOM-killed, and not its replacement
    #[arg(long)]
    previous: bool,
    /// Only stacks with a function whose name matches
    #[arg(long, value_name = "REGEX", value_parser = query::parse_pattern)]
    focus: Option<Regex>,
    /// Leave out stacks with a function whose name matches
    #[arg(long, value_name = "REGEX", value_parser = query::parse_pattern)]
    ignore: Option<Regex>,
    /// Show the C functions of the Python interpreter between the Python ones. `export` always has them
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
        Ok((self.chosen(), Progress::during("Opening the source", || self.origin.open())?))
    }

    /// The profile for a picture or a table, and its notes.
    pub(crate) fn profile(&self) -> Result<(Profile, Notes)> {
        let (selection, source) = self.open()?;
        Progress::during("Reading the stacks", || {
            let profile = selection.shown_profile(&*source)?;
            let mut notes = Notes::of(&profile);
            // A summary has the latest figures, so it says nothing of an earlier moment.
            if self.metric.is_none() && self.at.is_none() {
                notes.point_to_mappings(&profile, &source.status(&selection.query.filter)?);
            }
            Ok((profile, notes))
        })
    }
}
