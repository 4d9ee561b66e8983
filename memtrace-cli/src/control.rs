//! `memtrace start` and `memtrace stop`: changes what a running daemon traces.

use anyhow::Result;

use crate::origin::Origin;

#[derive(clap::Args)]
pub(crate) struct Start {
    #[arg(long, value_name = "PID")]
    pid: u32,
    /// Sample inside the process, by patching its allocator
    #[arg(long)]
    gate: bool,
    #[command(flatten)]
    origin: Origin,
}

impl Start {
    pub(crate) fn run(self) -> Result<()> {
        let summaries = self.origin.daemon()?.start_trace(self.pid, self.gate)?;
        summaries.last().inspect(|summary| {
            eprintln!("tracing {}, as trace {}", summary.trace, summary.trace.id)
        });
        Ok(())
    }
}

#[derive(clap::Args)]
pub(crate) struct Stop {
    #[arg(long, value_name = "PID")]
    pid: u32,
    #[command(flatten)]
    origin: Origin,
}

impl Stop {
    pub(crate) fn run(self) -> Result<()> {
        let summaries = self.origin.daemon()?.stop_trace(self.pid)?;
        summaries.last().inspect(|summary| {
            eprintln!("stopped. To see it: memtrace flame --trace {} > out.svg", summary.trace.id)
        });
        Ok(())
    }
}
