//! Benchmarks. Each prints a table in Markdown, as docs/performance.md holds them.
//!
//! Every figure is CPU time, from runs that alternate with untraced ones, since a shared machine
//! drifts by more than the smaller effects. Only `services` and `latency` measure by the clock, as a client would.

mod attach;
mod cgroup;
mod chart;
mod explain;
mod heap;
mod history;
mod host;
mod micro;
mod programs;
mod runtimes;
mod services;
mod table;
mod tools;

use std::path::PathBuf;
use std::{env, fs, thread};

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde_json::{Value, json};

use self::table::Table;
use crate::install;
use crate::shell::{Run, as_root, is_root, target_dir};

const PACKAGES: &[&str] =
    &["bpftrace", "heaptrack", "libjemalloc-dev", "python3", "redis-server", "sqlite3", "time"];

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
    /// Python, Go and Java, under memtrace and their own profilers
    Runtimes,
    /// `memtrace explain` on heaps of up to 8 GiB
    Explain,
    /// `memtrace heap` on heaps of up to 8 GiB
    Heap,
    /// Reports on a day of history
    History,
    /// Watching and tracing many processes
    Host,
    /// redis's latency under the gate
    Latency,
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
    /// Also write the figure of every run to this file, as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Everything has been built, under this directory
    #[arg(long, hide = true)]
    built: Option<PathBuf>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    if options.built.is_none() {
        install::debian_packages(PACKAGES)?;
        crate::programs::build(&[
            "grow-glibc",
            "volume-glibc",
            "bulk-glibc",
            "bulk-jemalloc",
            "census-glibc",
            "census-jemalloc",
            "swing",
        ])?;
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
    let mut results = json!({ "machine": machine()?, "suites": {} });
    // The file is written before the first suite too, so that a bad path fails at once.
    let save = |results: &Value| match &options.json {
        Some(path) => fs::write(path, format!("{results:#}\n"))
            .with_context(|| format!("cannot write {}. Choose another --json", path.display())),
        None => Ok(()),
    };
    save(&results)?;
    for suite in if options.suites.is_empty() { Suite::value_variants() } else { &options.suites } {
        let tables = match suite {
            Suite::Bystander => micro::bystander(&lab),
            Suite::Micro => micro::run(&lab),
            Suite::Attach => attach::run(&lab),
            Suite::Explain => explain::run(&lab),
            Suite::Heap => heap::run(&lab),
            Suite::History => history::run(&lab),
            Suite::Host => host::run(&lab),
            Suite::Latency => services::gate_latency::run(&lab),
            Suite::Programs => programs::run(&lab, &options.only),
            Suite::Runtimes => runtimes::run(&lab, &options.only),
            Suite::Services => services::run(&lab, &options.only),
        }?;
        let name = suite.to_possible_value().context("a suite has no name")?;
        results["suites"][name.get_name()] = tables.iter().map(Table::to_json).collect();
        save(&results)?;
    }
    Ok(())
}

/// The processor and the kernel, on which every figure depends.
fn machine() -> Result<Value> {
    let processors = fs::read_to_string("/proc/cpuinfo")?;
    let model =
        processors.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    Ok(json!({
        "processor": model.map(|(_, name)| name),
        "cores": thread::available_parallelism()?.get(),
        "kernel": fs::read_to_string("/proc/sys/kernel/osrelease")?.trim(),
    }))
}
