//! The options that every report shares: where the data is, and which of it is wanted.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use memtrace_api::{Address, Client};
use memtrace_profile::Source;
use memtrace_profile::profile::{Metric, Profile};
use memtrace_profile::query::{At, Filter, Query};
use memtrace_profile::store::{DEFAULT_DATA_DIR, FILE_NAME, Reader};
use memtrace_profile::time::Time;
use memtrace_profile::trace::TraceId;
use regex::Regex;

#[derive(clap::Args)]
#[command(
    next_help_heading = "Source (by default the local daemon, or its data once it has stopped)"
)]
pub(crate) struct Origin {
    /// Read a recording, or a daemon's data directory
    #[arg(short, long, value_name = "FILE|DIR")]
    input: Option<PathBuf>,
    /// Ask this daemon
    #[arg(long, value_name = "unix:PATH", env = "MEMTRACE_SERVER")]
    server: Option<Address>,
}

impl Origin {
    pub(crate) fn open(&self) -> Result<Box<dyn Source>> {
        if let Some(path) = &self.input {
            return Ok(Box::new(Reader::open(path)?));
        }
        let address = self.server.clone().unwrap_or_default();
        let error = match Client::connect(&address) {
            Ok(client) => return Ok(Box::new(client)),
            Err(error) => error,
        };
        let data_dir = Path::new(DEFAULT_DATA_DIR);
        match error.kind() {
            ErrorKind::PermissionDenied => {
                bail!("you may not read {address}. Use sudo, or join the memtrace group")
            }
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
                if address == Address::default() && data_dir.join(FILE_NAME).exists() {
                    return Ok(Box::new(Reader::open(data_dir)?));
                }
                bail!(
                    "no daemon is listening on {address}. Start one with `sudo memtraced --pid PID`, \
                     or read a recording or a stopped daemon's data directory with -i"
                )
            }
            _ => Err(anyhow!(error).context(format!("cannot reach the daemon on {address}"))),
        }
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Selection")]
pub(crate) struct Traces {
    /// Only this process; may be repeated
    #[arg(long, value_name = "PID", value_delimiter = ',')]
    pid: Vec<u32>,
    /// Only processes whose name, or whose executable's, matches
    #[arg(long, value_name = "GLOB")]
    name: Vec<String>,
    /// Only the container whose ID starts like this
    #[arg(long, value_name = "ID")]
    container: Vec<String>,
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
            trace: self.trace,
        }
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Selection")]
pub(crate) struct Selection {
    /// What to measure
    #[arg(long, default_value = Metric::default().name(), value_parser = metrics())]
    metric: Metric,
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
    #[command(flatten)]
    traces: Traces,
    #[command(flatten)]
    origin: Origin,
}

fn metrics() -> impl TypedValueParser<Value = Metric> {
    PossibleValuesParser::new(Metric::ALL.map(Metric::name)).try_map(|name| name.parse::<Metric>())
}

impl Selection {
    pub(crate) fn profile(&self) -> Result<Profile> {
        let Self { metric, since, until, at, previous, .. } = *self;
        let query = Query { metric, filter: self.traces.filter(), previous, since, until, at };
        let mut profile = self.origin.open()?.profile(&query)?;
        for (pattern, is_wanted) in [(&self.focus, true), (&self.ignore, false)] {
            pattern.iter().for_each(|pattern| profile.retain_matching(pattern, is_wanted));
        }
        Ok(profile)
    }
}
