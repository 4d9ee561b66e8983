//! Reads the current thread's stack, and sees through the return probes that are pending on it.

use memtrace_common::memory::{Memory, ReturnProbe, ReturnProbes, replaced_at};

use super::window::Window;
use crate::arch::{self, pt_regs};
use crate::task::{Task, field, read_user};

/// The current thread's stack, as it would be without return probes.
#[repr(C)]
pub(crate) struct UserStack {
    return_probes: ReturnProbes,
    /// This is open only during a walk.
    window: Window,
}

impl UserStack {
    #[inline(always)]
    pub(crate) fn innermost_return_probe(&mut self) -> &mut ReturnProbe {
        &mut self.return_probes[0]
    }

    #[inline(always)]
    pub(super) fn return_probes(&self) -> &ReturnProbes {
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

    /// The return address of the call with this `slot`, even if a return probe, perhaps another tracer's,
    /// has replaced it.
    #[inline(always)]
    pub(crate) fn caller_at(&mut self, registers: &pt_regs, slot: u64) -> Option<u64> {
        self.find_return_probes();
        self.replaced_return_address(slot).or_else(|| arch::return_address(registers, slot))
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
    fn read_upwards(&self, address: u64) -> Option<u64> {
        if !self.window.holds(address) {
            self.window.open(address);
        }
        self.read(address)
    }

    #[inline(always)]
    fn replaced_return_address(&self, slot: u64) -> Option<u64> {
        replaced_at(&self.return_probes, slot)
    }

    #[inline(always)]
    fn prefetch(&self, address: u64) {
        self.window.open(address);
    }
}
