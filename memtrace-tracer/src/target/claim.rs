//! Keeps two memtraces from fighting over a process.
//!
//! Any number may probe it, but a gate must be alone: a breakpoint on its jumps would break them.

use std::fs::File;
use std::path::Path;

use anyhow::{Result, ensure};

use super::process::Process;

/// A lock on a file of the process's that only its owner and root can open. It ends with its holder.
pub(crate) struct Claim {
    file: File,
    is_sole: bool,
}

impl Claim {
    pub(crate) fn share(process: &Process) -> Result<Self> {
        // Each mount of /proc has locks of its own, so a pod uses the host's if that is in reach.
        let own = format!("/proc/{}/personality", process.pid());
        let hosts = Path::new("/proc/1/root").join(&own[1..]);
        let is_same_namespace = Path::new("/proc/1/root/proc/self").read_link().ok()
            == Path::new("/proc/self").read_link().ok();
        let file = File::open(if is_same_namespace { &hosts } else { Path::new(&own) })
            .or_else(|_| File::open(&own))?;
        ensure!(
            file.try_lock_shared().is_ok(),
            "another memtrace is tracing it through a gate. Stop that one, or ask it: \
             `memtrace export --format recording --pid {}`",
            process.pid()
        );
        Ok(Self { file, is_sole: false })
    }

    /// Does `work` as the only memtrace on the process, and stays so if that succeeds.
    pub(crate) fn alone<T>(&mut self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let attempt = || {
            ensure!(
                self.file.try_lock().is_ok(),
                "it is probed by another tool or another memtrace"
            );
            work()
        };
        let outcome = attempt();
        self.is_sole |= outcome.is_ok();
        // An upgrade that fails has given up the lock that it began with.
        ensure!(
            self.is_sole || self.file.try_lock_shared().is_ok(),
            "another memtrace is putting a gate in"
        );
        outcome
    }
}
