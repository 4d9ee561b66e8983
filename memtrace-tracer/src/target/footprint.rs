//! The memory of a process that the kernel cannot drop to make room: its anonymous memory, and the
//! shared memory that it has touched. ZGC, for one, keeps the whole Java heap in shared memory.

use std::io;

use super::process::Process;
use super::resident::Resident;

pub struct Footprint {
    resident: Resident,
    /// The bytes of files and of shared memory together, which is all that `statm` tells of those.
    backed_bytes: u64,
    shared_bytes: u64,
}

impl Footprint {
    pub fn open(process: &Process) -> io::Result<Self> {
        Ok(Self { resident: Resident::open(process)?, backed_bytes: 0, shared_bytes: 0 })
    }

    /// `None` once the process has gone. `status` costs several times as much to read as `statm`, so
    /// it is read only when the shared memory may have changed.
    pub fn read(&mut self, process: &Process) -> Option<u64> {
        let (all, anonymous) = self.resident.read()?;
        if all - anonymous != self.backed_bytes {
            self.shared_bytes = process.status().ok()?.bytes("RssShmem").unwrap_or(0);
            self.backed_bytes = all - anonymous;
        }
        Some(anonymous + self.shared_bytes)
    }
}
