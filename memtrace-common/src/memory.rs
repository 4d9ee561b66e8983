//! What a stack walk reads from, and the ways in which a walk can end.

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

/// The memory of the thread being walked. Addresses are plain words here, because a walk computes
/// them from whatever the registers and the stack hold.
pub trait Memory {
    fn read(&self, address: u64) -> Option<u64>;

    /// Reads a return address, which a return probe may have replaced.
    #[inline(always)]
    fn read_return_address(&self, address: u64) -> Option<u64> {
        self.read(address)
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
    fn read_return_address(&self, address: u64) -> Option<u64> {
        M::read_return_address(self, address)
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
