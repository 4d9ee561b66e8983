//! `memtrace`: records native memory, and makes reports of recordings and of a daemon's history.

mod control;
#[cfg(has_tracer)]
mod detach;
#[cfg(has_tracer)]
mod doctor;
mod manual;
mod origin;
mod progress;
#[cfg(has_tracer)]
mod record;
mod report;
mod scanner;
mod selection;
mod ui;
mod watch;

use std::io;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

/// Shows where the memory of a growing process or container is, and which code holds it
#[derive(Parser)]
#[command(
    name = "memtrace",
    version,
    after_help = "\
If a process keeps growing, go through these in order:
  sudo memtrace explain --pid 1234           see where its memory is now. This only reads
  sudo memtrace heap --pid 1234 --holders    if that is in malloc: see what it is, and who holds it
  sudo memtraced --pid 1234                  start the daemon that traces it, and leave that running
  memtrace leaks                             after a minute: see what keeps growing, and on which line
  memtrace ui                                explore the same in a browser

To trace a command from its start into a file, without a daemon:
  sudo memtrace record -- ./server

`memtrace COMMAND --help` has each command's options."
)]
enum Command {
    /// Show where the memory of a process or a container is, and what to do about it
    Explain(report::Explain),
    /// Show what is in a heap that has already grown, what is lost, and who holds the rest
    Heap(report::Heap),
    /// Trace a process or a command into a file
    #[cfg(has_tracer)]
    Record(record::Record),
    /// Draw the stacks that hold memory as a flamegraph, in SVG
    Flame(report::Flame),
    /// Find what keeps growing, and name the code or the part of memory behind it
    Leaks(report::Leaks),
    /// List the functions or the lines that hold the most memory
    Top(report::Top),
    /// Show what has grown between two moments, or since another recording
    Diff(report::Diff),
    /// Draw which functions call those that hold memory, in SVG or DOT
    Graph(report::Graph),
    /// Serve a page on which to explore the memory in a browser
    Ui(ui::Ui),
    /// Follow the traced processes live in the terminal, as top does
    Watch(watch::Watch),
    /// Write the stacks in a format for other tools, or save them as a recording
    Export(report::Export),
    /// List the traced processes, with what each holds and what tracing costs it
    Status(report::Status),
    /// Tell a running daemon to start tracing a process
    Start(control::Start),
    /// Tell a running daemon to stop tracing a process
    Stop(control::Stop),
    /// Check whether tracing will work here, and say how to fix what will not
    #[cfg(has_tracer)]
    Doctor(doctor::Doctor),
    /// Undo the patch that a killed memtrace has left in a process's allocator
    #[cfg(has_tracer)]
    Detach(detach::Detach),
    /// Print the completions for a shell
    Completions(manual::Completions),
    /// Write the man pages
    Manual(manual::Manual),
}

fn main() -> ExitCode {
    memtrace_api::install_cryptography();
    let reported = match Command::parse() {
        #[cfg(has_tracer)]
        Command::Record(record) => return record.run(),
        Command::Explain(explain) => explain.run(),
        Command::Heap(heap) => heap.run(),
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
        #[cfg(has_tracer)]
        Command::Doctor(doctor) => doctor.run(),
        #[cfg(has_tracer)]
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
