//! Keeps two memtraces from fighting over a process.
//!
//! Any number may probe a process, or listen at its gate. But to put a gate in or take it out, a
//! memtrace must be alone: another's breakpoints would break the gate's jumps.

use std::fs::File;
use std::path::Path;
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::process::Process;

/// Another memtrace may be alone just for the moment that it takes to put a gate in.
const PAUSES: [Duration; 10] = [Duration::from_millis(50); 10];

/// A lock on a file of the process's that only its owner and root can open. It ends with its holder.
pub(crate) struct Claim {
    file: File,
    /// `flock` gives up a shared lock before it tries for a sole one, and another memtrace could slip
    /// in there. So whoever tries holds the lock of this second file.
    turn: File,
    is_sole: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("it is probed by another tool or another memtrace")]
pub(crate) struct NotAlone;

impl Claim {
    pub(crate) fn share(process: &Process) -> Result<Self> {
        let claim = Self::open(process)?;
        let has_lock = || claim.file.try_lock_shared().is_ok();
        ensure!(
            has_lock() || PAUSES.into_iter().map(thread::sleep).any(|()| has_lock()),
            "another memtrace is tracing it through a gate. Stop that one, or ask it: \
             `memtrace export --format recording --pid {}`",
            process.pid()
        );
        Ok(claim)
    }

    /// Claims a process only if no memtrace has it, and fails with [`NotAlone`] otherwise.
    pub(crate) fn sole(process: &Process) -> Result<Self> {
        let claim = Self { is_sole: true, ..Self::open(process)? };
        // The turn is held to the end, so that nobody is just between two locks.
        ensure!(claim.turn.try_lock().is_ok() && claim.file.try_lock().is_ok(), NotAlone);
        Ok(claim)
    }

    fn open(process: &Process) -> Result<Self> {
        // Each mount of /proc has locks of its own, so a pod uses the host's if that is in reach.
        let is_same_namespace = Path::new("/proc/1/root/proc/self").read_link().ok()
            == Path::new("/proc/self").read_link().ok();
        let open = |name: &str| {
            let own = format!("/proc/{}/{name}", process.pid());
            let hosts = Path::new("/proc/1/root").join(&own[1..]);
            File::open(if is_same_namespace { &hosts } else { Path::new(&own) })
                .or_else(|_| File::open(&own))
        };
        Ok(Self { file: open("personality")?, turn: open("syscall")?, is_sole: false })
    }

    /// Gives the claim up before it is dropped.
    pub(crate) fn release(&mut self) {
        // Unlocking an open file cannot fail.
        let _ = self.file.unlock();
    }

    /// Does `work` as the only memtrace on the process. If that succeeds and `stays_alone`, no other
    /// memtrace can claim the process from then on.
    pub(crate) fn alone<T>(
        &mut self,
        stays_alone: bool,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        ensure!(self.turn.try_lock().is_ok(), NotAlone);
        let outcome = if self.file.try_lock().is_ok() { work() } else { Err(NotAlone.into()) };
        self.is_sole |= stays_alone && outcome.is_ok();
        let is_claimed = self.is_sole || self.file.try_lock_shared().is_ok();
        self.turn.unlock()?;
        ensure!(is_claimed, "another memtrace is putting a gate in");
        outcome
    }
}
