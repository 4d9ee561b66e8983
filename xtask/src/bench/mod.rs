//! Benchmarks. Each prints a table in Markdown, as docs/performance.md holds them.
//!
//! Every figure is CPU time, from runs that alternate with untraced ones, since a shared machine
//! drifts by more than the smaller effects. Only `services` measures by the clock, as a client would.

mod attach;
mod chart;
mod explain;
mod history;
mod host;
mod micro;
mod programs;
mod runtimes;
mod services;
mod tools;

use std::path::PathBuf;
use std::{env, fmt};

use anyhow::Result;
use clap::ValueEnum;

use crate::install;
use crate::shell::{Run, as_root, is_root, target_dir};

const PACKAGES: &[&str] =
    &["bpftrace", "heaptrack", "libjemalloc2", "python3", "redis-server", "sqlite3", "time"];

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Suite {
    /// A malloc/free pair
    Micro,
    /// System calls and page faults in a process that is not traced
    Bystander,
    /// The time, the memory and the pause of attaching
    Attach,
    /// Real programs, under memtrace and its peers
    Programs,
    /// Python and Go, under memtrace and Python's own tracers
    Runtimes,
    /// `memtrace explain` on heaps of up to 8 GiB
    Explain,
    /// Reports on a day of history
    History,
    /// Watching and tracing many processes
    Host,
    /// The throughput and latency of services, with and without CPU limits
    Services,
}

#[derive(clap::Args)]
pub(crate) struct Options {
    /// [default: all]
    suites: Vec<Suite>,
    /// How many times to take each figure
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// In `programs` and `runtimes`, only the tools whose names hold this; in `services`, only such rows
    #[arg(long, default_value = "", hide_default_value = true)]
    only: String,
    /// Everything has been built, under this directory
    #[arg(long, hide = true)]
    built: Option<PathBuf>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    if options.built.is_none() {
        install::debian_packages(PACKAGES)?;
        crate::programs::build(&["grow-glibc", "volume-glibc", "census-glibc", "census-jemalloc"])?;
        if options.suites.is_empty() || options.suites.contains(&Suite::Services) {
            services::prepare()?;
        }
        if options.suites.is_empty() || options.suites.contains(&Suite::Runtimes) {
            runtimes::prepare()?;
        }
        crate::programs::build_release()?;
        if !is_root() {
            return as_root(&[], env::current_exe()?)
                .args(env::args_os().skip(1))
                .arg("--built")
                .arg(target_dir())
                .run();
        }
    }
    let lab = tools::Lab::new(options.built.clone().unwrap_or_else(target_dir), options.runs)?;
    for suite in if options.suites.is_empty() { Suite::value_variants() } else { &options.suites } {
        match suite {
            Suite::Bystander => micro::bystander(&lab)?,
            Suite::Micro => micro::run(&lab)?,
            Suite::Attach => attach::run(&lab)?,
            Suite::Explain => explain::run(&lab)?,
            Suite::History => history::run(&lab)?,
            Suite::Host => host::run(&lab)?,
            Suite::Programs => programs::run(&lab, &options.only)?,
            Suite::Runtimes => runtimes::run(&lab, &options.only)?,
            Suite::Services => services::run(&lab, &options.only)?,
        }
    }
    Ok(())
}

/// The figures of several runs. Shown as the median, with the least and the greatest.
#[derive(Clone, Default)]
struct Spread(Vec<f64>);

impl Spread {
    fn add(&mut self, figure: f64) {
        self.0.insert(self.0.partition_point(|&other| other < figure), figure);
    }

    fn median(&self) -> f64 {
        self.0[(self.0.len() - 1) / 2].midpoint(self.0[self.0.len() / 2])
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = [100.0, 10.0].into_iter().filter(|&limit| self.median().abs() < limit).count();
        write!(f, "{:.digits$}", self.median())?;
        match self.0.as_slice() {
            [least, .., greatest] => write!(f, " ({least:.digits$}–{greatest:.digits$})"),
            _ => Ok(()),
        }
    }
}
