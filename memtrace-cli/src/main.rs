//! `memtrace`: records native memory, and makes reports of recordings and of a daemon's history.

mod control;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod detach;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod doctor;
mod manual;
mod origin;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod record;
mod report;
mod selection;
mod ui;
mod watch;

use std::io;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

/// Shows which code holds a process's native memory
#[derive(Parser)]
#[command(
    name = "memtrace",
    version,
    after_help = "\
Examples:
  sudo memtrace explain --pid 1234           where its memory is, now
  sudo memtraced --pid 1234                  trace a running process
  memtrace flame --since 10m > out.svg       what it allocated in the last 10 minutes and still holds
  memtrace leaks                             what keeps growing, and is never freed
  sudo memtrace record -- ./server           trace a command from its start, into a file"
)]
enum Command {
    /// Show where the memory of a process or a container is, and what to do about it
    Explain(report::Explain),
    /// Trace a process or a command into a file
    #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
    Record(record::Record),
    /// Draw a flamegraph, as SVG
    Flame(report::Flame),
    /// Tell leaks from caches, and rank them
    Leaks(report::Leaks),
    /// List the functions that account for the most
    Top(report::Top),
    /// Show what has grown between two moments, or since another recording
    Diff(report::Diff),
    /// Draw the call graph, as SVG or DOT
    Graph(report::Graph),
    /// Explore in a browser
    Ui(ui::Ui),
    /// Follow a daemon live, as top does
    Watch(watch::Watch),
    /// Write a profile for other tools, or cut out a recording
    Export(report::Export),
    /// List the traces: what each holds, and what it costs
    Status(report::Status),
    /// Have a running daemon trace a process
    Start(control::Start),
    /// Have a running daemon let go of a process
    Stop(control::Stop),
    /// Check the kernel, the privileges and a process, and say how to mend each
    #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
    Doctor(doctor::Doctor),
    /// Remove the gate that a killed memtrace left in a process
    #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
    Detach(detach::Detach),
    /// Print the completions for a shell
    Completions(manual::Completions),
    /// Write the man pages
    Manual(manual::Manual),
}

fn main() -> ExitCode {
    memtrace_api::install_cryptography();
    let reported = match Command::parse() {
        #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
        Command::Record(record) => return record.run(),
        Command::Explain(explain) => explain.run(),
        Command::Flame(flame) => flame.run(),
        Command::Leaks(leaks) => leaks.run(),
        Command::Top(top) => top.run(),
        Command::Diff(diff) => diff.run(),
        Command::Graph(graph) => graph.run(),
        Command::Ui(ui) => ui.run(),
        Command::Watch(watch) => watch.run(),
        Command::Completions(completions) => completions.run(Command::command()),
        Command::Manual(manual) => manual.run(Command::command()),
        Command::Export(export) => export.run(),
        Command::Status(status) => status.run(),
        Command::Start(start) => start.run(),
        Command::Stop(stop) => stop.run(),
        #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
        Command::Doctor(doctor) => doctor.run(),
        #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
        Command::Detach(detach) => detach.run(),
    };
    match reported {
        Ok(()) => ExitCode::SUCCESS,
        // The reader, such as `head`, has had enough.
        Err(error)
            if error
                .downcast_ref()
                .is_some_and(|error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("memtrace: {error:#}");
            ExitCode::FAILURE
        }
    }
}
