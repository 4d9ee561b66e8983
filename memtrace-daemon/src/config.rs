//! The daemon's options, from its command line and from `MEMTRACED_*` variables.

use std::path::PathBuf;
use std::time::Duration;

use clap::{CommandFactory, FromArgMatches, Parser};
use memtrace_api::Address;
use memtrace_profile::store::DEFAULT_DATA_DIR;
use memtrace_profile::units::{parse_duration, parse_size};
use memtrace_tracer::Pid;

const MIN_DISK: u64 = 1 << 20;

/// Traces the native memory of running processes, keeps its history and serves it
#[derive(Parser)]
#[command(
    name = "memtraced",
    version,
    after_help = "\
Examples:
  sudo memtraced --pid 1234
  memtrace flame --since 10m > out.svg"
)]
pub(crate) struct Config {
    /// Trace this process and its descendants; may be repeated
    #[arg(long, value_name = "PID", required = true, value_delimiter = ',')]
    pub(crate) pid: Vec<Pid>,
    /// Where history is kept
    #[arg(long, value_name = "DIR", default_value = DEFAULT_DATA_DIR)]
    pub(crate) data_dir: PathBuf,
    /// How much history to keep in detail
    #[arg(long, value_name = "TIME", default_value = "24h", value_parser = parse_duration)]
    pub(crate) retain: Duration,
    /// The most disk that history may take
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = disk_size)]
    pub(crate) max_disk: u64,
    /// Where to serve gRPC; may be repeated
    #[arg(long, value_name = "unix:PATH", default_values_t = [Address::default()])]
    pub(crate) listen: Vec<Address>,
    #[command(flatten)]
    pub(crate) tracing: memtrace_tracer::Options,
}

fn disk_size(text: &str) -> Result<u64, String> {
    let size = parse_size(text)?;
    if size >= MIN_DISK { Ok(size) } else { Err("the store needs at least 1MiB".to_owned()) }
}

impl Config {
    pub(crate) fn load() -> Self {
        let command = Self::command().mut_args(|option| {
            let variable = format!("MEMTRACED_{}", option.get_id().as_str().to_uppercase());
            let is_switch = !option.get_action().takes_values();
            let option = option.env(variable).hide_env_values(true);
            if is_switch {
                option.value_parser(clap::builder::BoolishValueParser::new())
            } else {
                option
            }
        });
        Self::from_arg_matches(&command.get_matches()).unwrap_or_else(|error| error.exit())
    }
}
