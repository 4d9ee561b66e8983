//! The project's own tasks. Each installs what it lacks, and uses sudo where it must.

mod arch;
mod bench;
mod btf;
mod cross_test;
mod debian;
mod demo;
mod dist;
mod ebpf;
mod fuzz;
mod image;
mod install;
mod kubernetes;
mod programs;
mod session;
mod shell;
mod test;
mod vm;

use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Attach to a leaking program that is already running, and draw its flamegraph
    Demo,
    /// Run the tests
    Test(test::Options),
    /// Boot a Kubernetes node, install the chart, and see two pods through their OOM kills
    Kubernetes,
    /// Run the daemon for half an hour beside redis, a JVM and process churn
    Soak,
    /// Fuzz the parsers
    Fuzz(fuzz::Options),
    /// Build the tarballs, the .deb files and the container image
    Dist(dist::Options),
    /// Check the formatting, and lint all the code
    Lint,
    /// Rebuild the committed BPF objects
    Ebpf(ebpf::Options),
    /// Measure what tracing costs, beside other tools
    Bench(bench::Options),
}

fn main() -> ExitCode {
    let result = match Task::parse() {
        Task::Demo => demo::run(),
        Task::Test(options) => test::run(&options),
        Task::Kubernetes => kubernetes::run(),
        Task::Soak => test::run_apart(test::SOAK),
        Task::Fuzz(options) => fuzz::run(&options),
        Task::Dist(options) => dist::run(&options),
        Task::Lint => test::lint(),
        Task::Ebpf(options) => ebpf::run(&options),
        Task::Bench(options) => bench::run(&options),
    };
    result
        .inspect_err(|error| eprintln!("xtask: {error:#}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
