//! What a stack walk reads from, and the ways in which a walk can end.

use bytemuck::{Pod, Zeroable};

/// How a walk ended.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The walk reached the entry of the program or of its thread.
    Complete,
    TooDeep,
    /// The stack could not be read, perhaps because it is swapped out.
    Unreadable,
    /// The code has no usable table, and no frame pointer leads out of it.
    NoRule,
    /// The code was mapped a moment ago, and its table has not arrived.
    NewCode,
}

impl Outcome {
    pub fn from_code(code: u64) -> Self {
        [Self::Complete, Self::TooDeep, Self::Unreadable, Self::NewCode]
            .into_iter()
            .find(|&outcome| outcome as u64 == code)
            .unwrap_or(Self::NoRule)
    }
}

/// A call whose return address the kernel has replaced with that of its own trampoline.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ReturnProbe {
    /// The stack pointer as the call began, or 0 for no call. On x86-64 the return address lies there.
    pub slot: u64,
    pub original: u64,
}

/// The return probes that are pending in one thread, innermost first.
pub type ReturnProbes = [ReturnProbe; 3];

/// The return address that one of the `probes` has replaced in the call with this slot.
#[inline(always)]
pub fn replaced_at(probes: &ReturnProbes, slot: u64) -> Option<u64> {
    probes.iter().find(|probe| probe.slot == slot).map(|probe| probe.original)
}

/// The memory of the thread being walked. Addresses are plain words here, because a walk computes
/// them from whatever the registers and the stack hold.
pub trait Memory {
    fn read(&self, address: u64) -> Option<u64>;

    /// Reads a word of the stack. The next reads are likely to lie just above it.
    #[inline(always)]
    fn read_upwards(&self, address: u64) -> Option<u64> {
        self.read(address)
    }

    /// The true return address of the call with this [slot](ReturnProbe::slot), if it has a return probe.
    #[inline(always)]
    fn replaced_return_address(&self, _slot: u64) -> Option<u64> {
        None
    }

    /// Announces several reads in the few hundred bytes from `address` on, which may then cost less.
    #[inline(always)]
    fn prefetch(&self, _address: u64) {}
}

impl<M: Memory> Memory for &M {
    #[inline(always)]
    fn read(&self, address: u64) -> Option<u64> {
        M::read(self, address)
    }

    #[inline(always)]
    fn read_upwards(&self, address: u64) -> Option<u64> {
        M::read_upwards(self, address)
    }

    #[inline(always)]
    fn replaced_return_address(&self, slot: u64) -> Option<u64> {
        M::replaced_return_address(self, slot)
    }

    #[inline(always)]
    fn prefetch(&self, address: u64) {
        M::prefetch(self, address);
    }
}

#[inline(always)]
pub(crate) fn read(memory: &impl Memory, address: u64) -> Result<u64, Outcome> {
    memory.read(address).ok_or(Outcome::Unreadable)
}
