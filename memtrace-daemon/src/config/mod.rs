//! The daemon's options: from its command line, from `MEMTRACED_*` variables, and from a file, in that
//! order of precedence.

mod file;

use std::path::PathBuf;
use std::time::Duration;

use clap::error::ErrorKind;
use clap::{CommandFactory, FromArgMatches, Parser};
use memtrace_profile::store::{DEFAULT_DATA_DIR, Retention};
use memtrace_profile::units::{parse_duration, parse_size};

use crate::{push, select, serve};

/// Traces the memory of running processes, and keeps a history for `memtrace` to report on
///
/// Run it as root, and choose processes with --pid, --name, --cgroup, --all or --kubernetes. It
/// stays in the foreground, and logs `tracing pid N` once a process is being traced. Then run
/// `memtrace leaks` or `memtrace flame` in another terminal. Those also work after memtraced has
/// stopped.
#[derive(Parser)]
#[command(
    name = "memtraced",
    version,
    after_help = "\
Examples:
  sudo memtraced --pid 1234                     trace one process and its descendants
  sudo memtraced --all --when-growing --gate    trace any process while its memory grows
  memtrace flame --since 10m > out.svg          then draw recent allocations not yet freed"
)]
pub(crate) struct Config {
    /// Read options from this TOML file
    ///
    /// Its keys are the long options without the leading dashes, as in `max-disk = "2GiB"` or `name
    /// = ["java", "redis*"]`. The command line overrides MEMTRACED_* variables, and both override
    /// the file.
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The directory in which to store the history. Each daemon needs its own
    #[arg(long, value_name = "DIR", default_value = DEFAULT_DATA_DIR)]
    pub(crate) data_dir: PathBuf,
    /// How long to keep detailed history, such as 6h or 2d
    ///
    /// Traces that ended longer ago are deleted. For a process that is still traced, older history
    /// is merged into one total for each stack.
    #[arg(long, value_name = "TIME", default_value = "24h", value_parser = parse_duration)]
    pub(crate) retain: Duration,
    /// The most disk space that the history may take
    ///
    /// At this limit, memtraced deletes ended traces, oldest first, and then merges old history. It
    /// keeps the traces of OOM-killed processes longest.
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = disk_size)]
    pub(crate) max_disk: u64,
    /// Print a tab-completion script for this shell, and exit
    #[arg(long, value_name = "SHELL")]
    completions: Option<clap_complete::Shell>,
    /// Write the man page into this directory, and exit
    #[arg(long, value_name = "DIR")]
    manual: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) select: select::Options,
    #[command(flatten)]
    pub(crate) tracing: memtrace_setup::TracingOptions,
    #[command(flatten)]
    pub(crate) serve: serve::Options,
    #[command(flatten)]
    pub(crate) push: push::Options,
}

fn disk_size(text: &str) -> Result<u64, String> {
    let size = parse_size(text)?;
    if size >= Retention::MIN_DISK {
        Ok(size)
    } else {
        Err("the history needs at least 1MiB".to_owned())
    }
}

fn command() -> clap::Command {
    Config::command().mut_args(|option| {
        let variable = format!("MEMTRACED_{}", option.get_id().as_str().to_uppercase());
        let is_switch = !option.get_action().takes_values();
        let option = option.env(variable).hide_env_values(true);
        if is_switch {
            option.value_parser(clap::builder::BoolishValueParser::new())
        } else {
            option
        }
    })
}

impl Config {
    /// Exits on bad usage. `None` if all that was asked for has been done.
    pub(crate) fn load() -> std::io::Result<Option<Self>> {
        let refuse =
            |problem: String| -> ! { command().error(ErrorKind::InvalidValue, problem).exit() };
        let mut matches = command().get_matches();
        if let Some(path) = matches.get_one::<PathBuf>("config") {
            let from_file = file::arguments(path, &command(), &matches);
            let from_file = from_file
                .unwrap_or_else(|problem| refuse(format!("{}: {problem}", path.display())));
            // The file's come first, so that `--no-gate` overrides its `gate`.
            let mut arguments: Vec<_> = std::env::args_os().collect();
            arguments.splice(1..1, from_file.into_iter().map(Into::into));
            matches = command().get_matches_from(arguments);
        }
        let config = Self::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
        if let Some(shell) = config.completions {
            clap_complete::generate(shell, &mut command(), "memtraced", &mut std::io::stdout());
            return Ok(None);
        }
        if let Some(directory) = &config.manual {
            return clap_mangen::generate_to(command(), directory).map(|()| None);
        }
        config.select.check().and(config.serve.check()).unwrap_or_else(|problem| refuse(problem));
        Ok(Some(config))
    }
}
