//! Reads the current thread's stack, and sees through the return probes that are pending on it.

use memtrace_common::memory::Memory;

use super::window::Window;
use crate::task::{Task, field, read_user};

/// The current thread's stack, as it would be without return probes.
#[repr(C)]
pub(crate) struct UserStack {
    /// The innermost probe comes first.
    return_probes: [ReturnProbe; 3],
    /// This is open only during a walk.
    window: Window,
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
        self.replaced_at(slot).or_else(|| read_user(slot))
    }

    #[inline(always)]
    fn replaced_at(&self, slot: u64) -> Option<u64> {
        self.return_probes.iter().find(|probe| probe.slot == slot).map(|probe| probe.original)
    }

    /// Forgets what a walk has read.
    #[inline(always)]
    pub(super) fn end_walk(&self) {
        self.window.close();
    }
}

impl Memory for UserStack {
    #[inline(always)]
    fn read(&self, address: u64) -> Option<u64> {
        self.window.read(address).or_else(|| read_user(address))
    }

    #[inline(always)]
    fn read_return_address(&self, address: u64) -> Option<u64> {
        self.replaced_at(address).or_else(|| {
            // The return addresses of the next few callers lie just above this one.
            if !self.window.holds(address) {
                self.window.open(address);
            }
            self.read(address)
        })
    }

    #[inline(always)]
    fn prefetch(&self, address: u64) {
        self.window.open(address);
    }
}
