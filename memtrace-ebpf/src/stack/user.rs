//! Reads the current thread's stack, and sees through the return probes that are pending on it.

use memtrace_common::memory::Memory;

use crate::task::{Task, field, read_user};

/// The current thread's stack, as it would be without return probes.
#[repr(C)]
pub(crate) struct UserStack {
    /// The innermost probe comes first.
    return_probes: [ReturnProbe; 3],
}

#[repr(C)]
pub(crate) struct ReturnProbe {
    /// Where the kernel has replaced a return address; 0 for nowhere.
    pub(crate) slot: u64,
    pub(crate) original: u64,
}

impl UserStack {
    #[inline(always)]
    pub(crate) fn innermost_return_probe(&mut self) -> &mut ReturnProbe {
        &mut self.return_probes[0]
    }

    #[inline(always)]
    pub(super) fn return_probes(&self) -> &[ReturnProbe; 3] {
        &self.return_probes
    }

    #[inline(always)]
    pub(crate) fn assume_intact(&mut self) {
        for probe in &mut self.return_probes {
            probe.slot = 0;
        }
    }

    #[inline(always)]
    pub(crate) fn find_return_probes(&mut self) {
        let mut instance: u64 = field!(Task::current().0, task_utask, utask_returns);
        self.assume_intact();
        for probe in &mut self.return_probes {
            if instance == 0 {
                break;
            }
            probe.slot = field!(instance, return_slot);
            probe.original = field!(instance, return_address);
            instance = field!(instance, return_next);
        }
    }

    /// The return address at `slot`, even if a return probe, perhaps another tracer's, has replaced it.
    #[inline(always)]
    pub(crate) fn caller_at(&mut self, slot: u64) -> Option<u64> {
        self.find_return_probes();
        self.read_return_address(slot)
    }
}

impl Memory for UserStack {
    #[inline(always)]
    fn read(&self, address: u64) -> Option<u64> {
        read_user(address)
    }

    #[inline(always)]
    fn read_return_address(&self, address: u64) -> Option<u64> {
        match self.return_probes.iter().find(|probe| probe.slot == address) {
            Some(probe) => Some(probe.original),
            None => read_user(address),
        }
    }
}
