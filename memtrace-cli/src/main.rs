//! `memtrace`: records native memory, and makes reports of recordings and of a daemon's history.

#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod detach;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod record;
mod report;
mod selection;

use std::io;
use std::process::ExitCode;

use clap::Parser;

/// Shows which code holds a process's native memory
#[derive(Parser)]
#[command(
    name = "memtrace",
    version,
    after_help = "\
Examples:
  sudo memtraced --pid 1234                  trace a running process
  memtrace flame --since 10m > out.svg       what it allocated in the last 10 minutes and still holds
  sudo memtrace record -- ./server           trace a command from its start, into a file"
)]
enum Command {
    /// Trace a process or a command into a file
    #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
    Record(record::Record),
    /// Draw a flamegraph, as SVG
    Flame(report::Flame),
    /// Write a profile for other tools
    Export(report::Export),
    /// List the traces: what each holds, and what it costs
    Status(report::Status),
    /// Remove the gate that a killed memtrace left in a process
    #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
    Detach(detach::Detach),
}

fn main() -> ExitCode {
    let reported = match Command::parse() {
        #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
        Command::Record(record) => return record.run(),
        Command::Flame(flame) => flame.run(),
        Command::Export(export) => export.run(),
        Command::Status(status) => status.run(),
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
