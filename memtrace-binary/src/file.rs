//! Files that belong to someone else: telling when one has changed, and mapping it.

use std::fs::{File, Metadata};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use memmap2::{Mmap, UncheckedAdvice};

/// A value that changes whenever a file's contents do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stamp {
    device: u64,
    inode: u64,
    size: u64,
    modified: (i64, i64),
}

impl Stamp {
    pub fn of(file: &File) -> io::Result<Self> {
        Ok(Self::from(&file.metadata()?))
    }
}

impl From<&Metadata> for Stamp {
    fn from(metadata: &Metadata) -> Self {
        let modified = (metadata.mtime(), metadata.mtime_nsec());
        Self { device: metadata.dev(), inode: metadata.ino(), size: metadata.size(), modified }
    }
}

/// A path that leads to this very file, even once it has been deleted.
pub fn path_of(fd: impl AsFd) -> PathBuf {
    let directory = if cfg!(target_os = "linux") { "/proc/self/fd" } else { "/dev/fd" };
    format!("{directory}/{}", fd.as_fd().as_raw_fd()).into()
}

/// A new file with no name. On Linux it needs no writable directory, which a pod may not have.
pub fn memory_file() -> io::Result<File> {
    #[cfg(target_os = "linux")]
    return {
        use nix::sys::memfd::{MFdFlags, memfd_create};
        Ok(memfd_create(c"memtrace", MFdFlags::MFD_CLOEXEC)?.into())
    };
    #[cfg(not(target_os = "linux"))]
    tempfile::tempfile()
}

/// An open file and its bytes, which may be read only inside [`guarded`](crate::truncation::guarded).
pub(crate) struct MappedFile {
    file: File,
    stamp: Stamp,
    bytes: Mmap,
}

impl MappedFile {
    pub(crate) fn new(file: File) -> io::Result<Self> {
        // SAFETY: the file's owner may change it under us. Only plain bytes are borrowed from the
        // mapping, for which any value is valid, and the parsers check every index as they use it.
        // So a change can only give wrong values. `guarded` covers a file that shrinks.
        let bytes = unsafe { Mmap::map(&file)? };
        Ok(Self { stamp: Stamp::of(&file)?, file, bytes })
    }

    pub(crate) fn file(&self) -> &File {
        &self.file
    }

    pub(crate) fn stamp(&self) -> Stamp {
        self.stamp
    }

    /// Whether the file is still as it was when it was mapped.
    pub(crate) fn is_intact(&self) -> bool {
        Stamp::of(&self.file).is_ok_and(|stamp| stamp == self.stamp)
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Unmaps the pages that have been read so far. Any that is read again comes back from the file.
    pub(crate) fn release(&self) {
        // SAFETY: the mapping is shared and read-only, so dropping its pages changes none of its bytes.
        // If the call fails, they merely stay.
        let _ = unsafe { self.bytes.unchecked_advise(UncheckedAdvice::DontNeed) };
    }
}
