//! The memory of a process that the kernel cannot drop to make room: its anonymous memory, in swap or
//! not, and its shared memory. ZGC, for one, keeps the whole Java heap in shared memory.

use std::io;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::process::Process;
use super::resident::Resident;
use super::shared_files::SharedFile;

/// A process's descriptors are looked through this often, and only its largest few files are followed.
const SEARCH_EVERY: Duration = Duration::from_secs(120);
const MAX_FILES: usize = 8;

pub struct Footprint {
    resident: Resident,
    /// What `statm` said last: all that is resident, and the anonymous part.
    last: (u64, u64),
    mapped_shared_bytes: u64,
    swapped_bytes: u64,
    /// The links to the files in memory that it has open, each with the file's device and inode.
    files: Vec<(PathBuf, (u64, u64))>,
    file_bytes: u64,
    search_at: Instant,
}

impl Footprint {
    pub fn open(process: &Process) -> io::Result<Self> {
        let (last, mapped_shared_bytes, swapped_bytes, files, file_bytes) = Default::default();
        let (resident, search_at) = (Resident::open(process)?, Instant::now());
        Ok(Self {
            resident,
            last,
            mapped_shared_bytes,
            swapped_bytes,
            files,
            file_bytes,
            search_at,
        })
    }

    /// `None` once the process has gone. `status` costs several times as much to read as `statm`, so
    /// it is read only when the shared memory or the swap may have changed.
    pub fn read(&mut self, process: &Process) -> Option<u64> {
        let (all, anonymous) = self.resident.read()?;
        let (last_all, last_anonymous) = std::mem::replace(&mut self.last, (all, anonymous));
        if all - anonymous != last_all - last_anonymous
            || anonymous < last_anonymous
            || self.swapped_bytes > 0
        {
            let status = process.status().ok()?;
            self.mapped_shared_bytes = status.bytes("RssShmem").unwrap_or(0);
            self.swapped_bytes = status.bytes("VmSwap").unwrap_or(0);
        }
        self.read_files(process);
        Some(anonymous + self.swapped_bytes + self.shared_bytes())
    }

    /// The part of the last reading that is shared memory. A file may be both mapped and open.
    pub fn shared_bytes(&self) -> u64 {
        self.mapped_shared_bytes.max(self.file_bytes)
    }

    /// A file that is written without being mapped is in none of the kernel's figures for a process.
    fn read_files(&mut self, process: &Process) {
        if Instant::now() >= self.search_at {
            let mut files = SharedFile::open_in(process);
            files.sort_by_key(|(_, file)| (std::cmp::Reverse(file.bytes), file.id));
            files.dedup_by_key(|(_, file)| file.id);
            self.files =
                files.into_iter().take(MAX_FILES).map(|(link, file)| (link, file.id)).collect();
            // A young process is still opening its files.
            let age = process.age().unwrap_or(SEARCH_EVERY);
            self.search_at = Instant::now() + (8 * age).min(SEARCH_EVERY);
        }
        let sizes = self.files.iter().filter_map(|(link, id)| {
            Some(SharedFile::through(link, link).filter(|file| file.id == *id)?.bytes)
        });
        self.file_bytes = sizes.sum();
    }
}
