//! `memtrace detach`: undoes what a killed memtrace has left in a process.

use anyhow::{Result, ensure};
use memtrace_tracer::{Pid, Process};

#[derive(clap::Args)]
#[command(after_help = "\
To trace a busy process cheaply, memtrace patches a small sampler, called the gate, into its \
allocator. It normally removes the patch when tracing ends. Use this command if it could not, \
for example because it was killed. The command also undoes --go-heap-profile. To end a trace in \
a running daemon, use `memtrace stop` instead.

Example:
  sudo memtrace detach --pid 1234")]
pub(crate) struct Detach {
    /// The process to restore, along with its descendants; may be repeated
    #[arg(long, value_name = "PID", required = true, value_delimiter = ',')]
    pid: Vec<Pid>,
}

impl Detach {
    pub(crate) fn run(self) -> Result<()> {
        let outcomes = memtrace_tracer::detach(
            self.pid.into_iter().map(Process::select).collect::<Result<_>>()?,
        );
        if outcomes.is_empty() {
            eprintln!(
                "there is nothing to remove: memtrace has left no changes in these processes"
            );
        }
        for (pid, outcome) in &outcomes {
            match outcome {
                Ok(()) => eprintln!("pid {pid}: its code is restored"),
                Err(error) => eprintln!("pid {pid}: {error:#}"),
            }
        }
        ensure!(
            outcomes.iter().all(|(_, outcome)| outcome.is_ok()),
            "some of memtrace's changes could not be removed. Stop any memtrace that traces the \
             process, and run this again as root while the process is active, not idle"
        );
        Ok(())
    }
}
