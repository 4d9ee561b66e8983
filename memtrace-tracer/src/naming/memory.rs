//! memtrace's own memory: how much of it symbol files may take, how it grows, and giving it back.

use std::io;

use memtrace_common::address::Address;
use nix::errno::Errno;

use crate::model::{Mapping, Pid};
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
pub fn return_free_memory() {
    // SAFETY: the call has no preconditions.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
}

/// Unmaps the pages of our own code and constants, of which most were needed only to start. Those that are
/// used again come back from the page cache.
pub(super) fn return_unused_code() -> io::Result<()> {
    let own = Address(return_unused_code as fn() -> _ as usize as u64);
    let mappings = Process::open(Pid::own())?.mappings()?;
    let Some(code) = mappings.iter().find(|it| it.range.contains(&own)) else { return Ok(()) };
    // The read-only data after the code has been relocated, and differs from the file.
    let is_as_in_file = |it: &&Mapping| {
        it.inode == code.inode && it.range.start <= code.range.start && !it.is_writable
    };
    for Mapping { range, .. } in mappings.iter().filter(is_as_in_file) {
        let (start, length) = (range.start.0 as *mut libc::c_void, range.end - range.start);
        // SAFETY: nothing has written to these pages, so the kernel maps the same bytes again.
        Errno::result(unsafe { libc::madvise(start, length as usize, libc::MADV_DONTNEED) })?;
    }
    Ok(())
}
