//! Opens a target's files without trusting them: never out of its root, and only regular ones.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::fcntl::{OFlag, OpenHow, ResolveFlag, open, openat2};
use nix::sys::stat::Mode;

use super::{Mapping, Process};

/// Names a file without opening it, which for a FIFO or a device could block or act.
const HANDLE: OFlag = OFlag::O_PATH.union(OFlag::O_CLOEXEC);

/// A path that leads to this very file, even once it has been deleted.
pub(crate) fn path_of(fd: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd()).into()
}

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
    pub(crate) fn open(&self, path: &Path) -> io::Result<File> {
        self.open_with(path, HANDLE)
    }

    /// For a file in a directory where anyone may put a link.
    pub(crate) fn open_no_link(&self, path: &Path) -> io::Result<File> {
        self.open_with(path, HANDLE | OFlag::O_NOFOLLOW)
    }

    fn open_with(&self, path: &Path, flags: OFlag) -> io::Result<File> {
        let resolve = ResolveFlag::RESOLVE_IN_ROOT | ResolveFlag::RESOLVE_NO_MAGICLINKS;
        reopen(openat2(&self.0, path, OpenHow::new().flags(flags).resolve(resolve))?)
    }
}

impl Process {
    pub(crate) fn root(&self) -> io::Result<Root> {
        Ok(Root(open(&self.path("root"), HANDLE | OFlag::O_DIRECTORY, Mode::empty())?))
    }

    /// The file behind a mapping, which may have been deleted, or may no longer be mapped.
    pub(crate) fn open_mapped(&self, mapping: &Mapping, root: &Root) -> io::Result<File> {
        let Mapping { range, path, inode, .. } = mapping;
        let link = self.path(&format!("map_files/{:x}-{:x}", range.start, range.end));
        let is_same = |file: &File| file.metadata().is_ok_and(|metadata| metadata.ino() == *inode);
        // Some file systems give `stat` another inode number than they give the kernel.
        let has_same_name = |file: &File| {
            let target = std::fs::read_link(path_of(file)).unwrap_or_default();
            Path::new(super::maps::without_deleted(target.as_os_str())).file_name()
                == path.file_name()
        };
        let by_link = open_regular(&link).ok().filter(|file| is_same(file) || has_same_name(file));
        let by_path = || root.open(path).ok().filter(is_same);
        by_link
            .or_else(by_path)
            .ok_or_else(|| io::Error::other("the file cannot be opened, or has been replaced"))
    }
}
