//! Opens a target's files without trusting them: never out of its root, and only regular ones.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use memtrace_binary::path_of;
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, open, openat2};
use nix::sys::stat::Mode;
use rustix::fs::{AtFlags, StatxFlags, statx};

/// Names a file without opening it, which for a FIFO or a device could block or act.
const HANDLE: OFlag = OFlag::O_PATH.union(OFlag::O_CLOEXEC);

fn reopen(handle: OwnedFd) -> io::Result<File> {
    let handle = File::from(handle);
    if !handle.metadata()?.is_file() {
        return Err(io::Error::other("not a regular file"));
    }
    File::open(path_of(&handle))
}

/// Opens a file by a path of our own.
pub(crate) fn open_regular(path: &Path) -> io::Result<File> {
    reopen(open(path, HANDLE, Mode::empty())?)
}

/// A process's root directory. It stays usable after the process has gone.
pub(crate) struct Root(OwnedFd);

impl Root {
    pub(super) fn new(link: &Path) -> io::Result<Self> {
        Ok(Self(open(link, HANDLE | OFlag::O_DIRECTORY, Mode::empty())?))
    }

    pub(crate) fn open(&self, path: &Path) -> io::Result<File> {
        self.open_with(path, HANDLE)
    }

    /// Opens a file in a directory where anyone may put a link.
    pub(crate) fn open_no_link(&self, path: &Path) -> io::Result<File> {
        self.open_with(path, HANDLE | OFlag::O_NOFOLLOW)
    }

    /// A handle on a directory, if that is on this device.
    pub(super) fn directory(&self, path: &Path, device: u64) -> io::Result<OwnedFd> {
        let resolve = ResolveFlag::RESOLVE_IN_ROOT | ResolveFlag::RESOLVE_NO_SYMLINKS;
        let how = OpenHow::new().flags(HANDLE | OFlag::O_DIRECTORY).resolve(resolve);
        let handle = openat2(&self.0, path, how)?;
        // A server's file system may be mounted here, and that is not to be asked for anything.
        let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
        let status = statx(&handle, "", flags, StatxFlags::empty())?;
        if libc::makedev(status.stx_dev_major, status.stx_dev_minor) != device {
            return Err(io::Error::other("another file system is mounted there"));
        }
        Ok(handle)
    }

    fn open_with(&self, path: &Path, flags: OFlag) -> io::Result<File> {
        let resolve = ResolveFlag::RESOLVE_IN_ROOT | ResolveFlag::RESOLVE_NO_MAGICLINKS;
        reopen(openat2(&self.0, path, OpenHow::new().flags(flags).resolve(resolve))?)
    }
}
