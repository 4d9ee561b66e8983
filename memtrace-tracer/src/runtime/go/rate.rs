//! `runtime.MemProfileRate`, which turns Go's heap profile on and off.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use memtrace_binary::HeapProfile;
use memtrace_common::address::Address;

/// No program would choose this rate. So whoever finds it knows that a memtrace has turned the profile on,
/// and can turn it off again, even if that memtrace was killed.
const OURS: u64 = HeapProfile::USUAL_RATE + 1;

pub(crate) struct ProfileRate {
    address: Address,
    /// The target's memory. This file stays bound to the program that it was opened on.
    memory: File,
}

impl ProfileRate {
    pub(crate) fn new(address: Address, memory: File) -> Self {
        Self { address, memory }
    }

    /// Whether a profile with this rate is one that a memtrace has turned on.
    pub(crate) fn is_ours(rate: u64) -> bool {
        rate == OURS
    }

    /// The mean number of bytes between samples, or 0 while the profile is off.
    pub(crate) fn get(&self) -> io::Result<u64> {
        let mut bytes = [0; 8];
        self.memory.read_exact_at(&mut bytes, self.address.0)?;
        Ok(i64::from_le_bytes(bytes).max(0) as u64)
    }

    /// The runtime looks at the rate for each allocation, and samples from the next one on.
    pub(crate) fn turn_on(&self) -> io::Result<()> {
        self.replace(0, OURS).map(drop)
    }

    /// Turns the profile off if a memtrace has turned it on, and returns whether one had.
    pub(crate) fn restore(&self) -> io::Result<bool> {
        self.replace(OURS, 0)
    }

    fn replace(&self, old: u64, new: u64) -> io::Result<bool> {
        let is_old = self.get()? == old;
        if is_old {
            self.memory.write_all_at(&new.to_le_bytes(), self.address.0)?;
        }
        Ok(is_old)
    }
}
