//! The three ways to name a place in code, each a type of its own so that they cannot be mixed up.

use core::ops::{Add, Range, Sub};

use bytemuck::{Pod, Zeroable};

/// A place in a process's memory.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct Address(pub u64);

impl Address {
    pub const EVERYWHERE: Range<Self> = Self(0)..Self(u64::MAX);
}

/// The sum stops at the end of the address space, because a target may supply any length.
impl Add<u64> for Address {
    type Output = Self;

    fn add(self, bytes: u64) -> Self {
        Self(self.0.saturating_add(bytes))
    }
}

/// The difference is the number of bytes between two addresses, or 0 if they are out of order.
impl Sub for Address {
    type Output = u64;

    fn sub(self, lower: Self) -> u64 {
        self.0.saturating_sub(lower.0)
    }
}

/// A place as an ELF file's own symbols and tables count it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ElfAddress(pub u64);

/// A number of bytes from the start of a file. The kernel places uprobes by these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FileOffset(pub u64);

/// How far the loader has moved an ELF file from the addresses that the file names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Bias(pub u64);

impl Bias {
    pub fn apply(self, address: ElfAddress) -> Address {
        Address(address.0.wrapping_add(self.0))
    }
}
