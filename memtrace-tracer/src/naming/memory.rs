//! memtrace's own memory: how much of it symbol files may take, how it grows, and giving it back.

use crate::model::Pid;
use crate::target::{Cgroup, Process, Resident};

/// Symbol files may take one part in this many of the memory limit.
const PARTS: u64 = 4;

pub(super) struct OwnMemory {
    resident: Option<Resident>,
    /// The allowance, once it has been read in this tick.
    allowance: Option<u64>,
}

impl OwnMemory {
    pub(super) fn new() -> Self {
        let resident = Process::open(Pid::own()).and_then(|own| Resident::open(&own)).ok();
        Self { resident, allowance: None }
    }

    /// How many bytes all parsed symbol files may take. Without a memory limit, they may take any.
    pub(super) fn allowance(&mut self) -> u64 {
        *self.allowance.get_or_insert_with(read_allowance)
    }

    /// Has the limit read again when it is next needed, since it can be changed while memtrace runs.
    pub(super) fn forget_limit(&mut self) {
        self.allowance = None;
    }

    /// Runs `work`, and tells by how much anonymous memory grew meanwhile. Other threads count too,
    /// so a large query at the same moment can have a file closed sooner than it had to be.
    pub(super) fn growth_during<T>(&self, work: impl FnOnce() -> T) -> (T, u64) {
        let anonymous = || Some(self.resident.as_ref()?.read()?.1);
        let (before, outcome, after) = (anonymous(), work(), anonymous());
        (outcome, before.zip(after).map_or(0, |(before, after)| after.saturating_sub(before)))
    }
}

fn read_allowance() -> u64 {
    Cgroup::own_memory_limit().map_or(u64::MAX, |limit| limit / PARTS)
}

/// Gives back to the system what the allocator would otherwise keep after a passing need.
pub(crate) fn return_free_memory() {
    // SAFETY: the call has no preconditions.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
}
