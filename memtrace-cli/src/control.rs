//! `memtrace start` and `memtrace stop`: changes what a running daemon traces.

use anyhow::Result;

use crate::origin::Origin;

#[derive(clap::Args)]
#[command(after_help = "\
memtraced must be running already. You must be root, or over TCP have the token from the \
daemon's --control-token-file.

Examples:
  sudo memtrace start --pid 1234
  sudo memtrace start --pid 1234 --gate    for a process that allocates heavily")]
pub(crate) struct Start {
    /// The process to start tracing
    #[arg(long, value_name = "PID")]
    pid: u32,
    /// Patch a small sampler into the process's allocator, which makes tracing far cheaper
    ///
    /// With direct probes (uprobes), every malloc and free traps into the kernel, which is too slow
    /// for a process that allocates heavily. With this sampler, called the gate, only sampled calls
    /// trap. The patch is removed when tracing ends.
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
#[command(after_help = "\
The process keeps running, and you can still make reports from what was recorded. You must be \
root, or over TCP have the token from the daemon's --control-token-file.

Example:
  sudo memtrace stop --pid 1234")]
pub(crate) struct Stop {
    /// The process to stop tracing
    #[arg(long, value_name = "PID")]
    pid: u32,
    #[command(flatten)]
    origin: Origin,
}

impl Stop {
    pub(crate) fn run(self) -> Result<()> {
        let summaries = self.origin.daemon()?.stop_trace(self.pid)?;
        summaries.last().inspect(|summary| {
            eprintln!(
                "stopped tracing. To see what was recorded: memtrace flame --trace {} > out.svg",
                summary.trace.id
            )
        });
        Ok(())
    }
}
