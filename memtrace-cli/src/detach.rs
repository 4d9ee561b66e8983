//! `memtrace detach`: undoes what a killed memtrace has left in a process.

use anyhow::{Result, ensure};
use memtrace_tracer::{Pid, Process};

#[derive(clap::Args)]
pub(crate) struct Detach {
    /// The process; its descendants are cleaned too
    #[arg(long, value_name = "PID", required = true, value_delimiter = ',')]
    pid: Vec<Pid>,
}

impl Detach {
    pub(crate) fn run(self) -> Result<()> {
        let outcomes = memtrace_tracer::detach(
            self.pid.into_iter().map(Process::select).collect::<Result<_>>()?,
        );
        if outcomes.is_empty() {
            eprintln!("there is nothing to remove");
        }
        for (pid, outcome) in &outcomes {
            match outcome {
                Ok(()) => eprintln!("pid {pid}: its code is restored"),
                Err(error) => eprintln!("pid {pid}: {error:#}"),
            }
        }
        ensure!(
            outcomes.iter().all(|(_, outcome)| outcome.is_ok()),
            "not all could be removed. Run this as root, when the process is at work and no memtrace traces it"
        );
        Ok(())
    }
}
