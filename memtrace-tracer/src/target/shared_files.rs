//! The files that live in memory: those on a tmpfs, memfds, and shared segments. The kernel charges
//! their pages to a cgroup whether or not any process maps them, and cannot drop them.

use std::cell::LazyCell;
use std::fs;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use memtrace_binary::{memory_file, path_of};
use procfs_core::process::MountInfo;
use rustix::fs::{AtFlags, CWD, FileType, StatxFlags, statx};

use super::maps::without_deleted;
use super::process::Process;
use super::regions::Region;

/// A process's descriptors past this many are not looked at, and nor are a tmpfs's entries.
const MAX_ENTRIES: usize = 1 << 16;
/// A longer path is cut, and a directory that has one is not entered.
const MAX_PATH_BYTES: usize = 240;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct SharedFile {
    /// Its device and its inode.
    pub(crate) id: (u64, u64),
    pub(crate) name: String,
    /// What it has in memory or in swap. A hole takes nothing.
    pub(crate) bytes: u64,
    /// When it was last written, in Unix seconds.
    pub(crate) modified: i64,
}

/// The tmpfs mounts of one process: the device and the mount point of each.
pub(crate) struct MemoryMounts(Vec<(u64, PathBuf)>);

/// The kernel's own mount, which holds memfds, System V segments and anonymous shared memory.
fn internal_device() -> Option<u64> {
    static DEVICE: OnceLock<Option<u64>> = OnceLock::new();
    *DEVICE.get_or_init(|| Some(memory_file().ok()?.metadata().ok()?.dev()))
}

/// Undoes the octal escapes that the kernel puts into the paths of `mountinfo`, which `procfs-core`
/// leaves as they are. The backslash comes last, so that what it yields is not read as an escape.
pub fn unescape_mount(path: &str) -> PathBuf {
    let escapes = [(r"\040", " "), (r"\011", "\t"), (r"\012", "\n"), (r"\134", r"\")];
    escapes.iter().fold(path.to_owned(), |path, (code, plain)| path.replace(code, plain)).into()
}

impl SharedFile {
    /// The regular file that `link` leads to, which its process knows as `path`.
    ///
    /// The file may turn out to be on a server that never answers, so only what the kernel has cached is asked for.
    fn at(directory: impl AsFd, link: &Path, path: &Path, flags: AtFlags) -> Option<Self> {
        let status =
            statx(directory, link, flags | AtFlags::STATX_DONT_SYNC, StatxFlags::BASIC_STATS)
                .ok()?;
        let device = libc::makedev(status.stx_dev_major, status.stx_dev_minor);
        let path = path.to_string_lossy();
        let path = &path[..path.floor_char_boundary(MAX_PATH_BYTES)];
        let name = match (path, Some(device) == internal_device()) {
            (_, false) if status.stx_nlink == 0 => format!("{path} (deleted)"),
            (_, false) => path.to_owned(),
            ("/dev/zero", true) => "anonymous shared memory".to_owned(),
            (segment, true) if segment.starts_with("/SYSV") => "System V segment".to_owned(),
            (memfd, true) => memfd.trim_start_matches('/').to_owned(),
        };
        FileType::from_raw_mode(status.stx_mode.into()).is_file().then_some(Self {
            id: (device, status.stx_ino),
            name,
            bytes: status.stx_blocks.saturating_mul(512),
            modified: status.stx_mtime.tv_sec,
        })
    }

    /// The same, for one of the links in `/proc`.
    pub(super) fn through(link: &Path, path: &Path) -> Option<Self> {
        Self::at(CWD, link, path, AtFlags::empty())
    }

    /// The files in memory that the process has open, each with the link that leads to it.
    pub(crate) fn open_in(process: &Process) -> Vec<(PathBuf, Self)> {
        // Most processes have no such file, and their mounts are then never read.
        let mounts = LazyCell::new(|| MemoryMounts::of(process));
        let descriptors = fs::read_dir(process.path("fd")).into_iter().flatten().flatten();
        let files = descriptors.take(MAX_ENTRIES).filter_map(|entry| {
            let link = entry.path();
            // A file system that has no disk has the major number 0.
            let (device, _) = Self::through(&link, Path::new(""))?.id;
            let target = (libc::major(device) == 0 && mounts.has_device(device))
                .then(|| fs::read_link(&link))?;
            let file = Self::through(&link, Path::new(without_deleted(target.ok()?.as_os_str())))?;
            Some((link, file))
        });
        files.collect()
    }

    /// The file behind a mapping. Its size stays 0 if memtrace may not look at it.
    pub(crate) fn behind(process: &Process, region: &Region) -> Self {
        let (path, id) = (&region.mapping.path, (region.device, region.mapping.inode));
        match Self::through(&process.link_to(&region.mapping), path) {
            Some(file) => Self { id, ..file },
            None => Self { id, name: path.to_string_lossy().into_owned(), bytes: 0, modified: 0 },
        }
    }
}

impl MemoryMounts {
    pub(crate) fn of(process: &Process) -> Self {
        let text = fs::read(process.path("mountinfo")).unwrap_or_default();
        let mounts = String::from_utf8_lossy_owned(text);
        let mounts = mounts.lines().filter(|line| line.contains(" - tmpfs ")).filter_map(|line| {
            let mount = MountInfo::from_line(line).ok().filter(|mount| mount.fs_type == "tmpfs")?;
            let (major, minor) = mount.majmin.split_once(':')?;
            let device = libc::makedev(major.parse().ok()?, minor.parse().ok()?);
            Some((device, unescape_mount(mount.mount_point.to_str()?)))
        });
        Self(mounts.collect())
    }

    pub(crate) fn has_device(&self, device: u64) -> bool {
        Some(device) == internal_device() || self.0.iter().any(|mount| mount.0 == device)
    }

    /// The files on these mounts that hold anything. No link is followed, and no other mount entered.
    pub(crate) fn listed_files(&self, process: &Process) -> Vec<SharedFile> {
        let Ok(root) = process.root() else { return Vec::new() };
        let (mut files, mut pending, mut entries) = (Vec::new(), self.0.clone(), 0..MAX_ENTRIES);
        while let Some((device, path)) = pending.pop().filter(|_| entries.next().is_some()) {
            let Ok(directory) = root.directory(&path, device) else { continue };
            let listing = fs::read_dir(path_of(&directory)).into_iter().flatten().flatten();
            for (entry, _) in listing.zip(&mut entries) {
                let (name, flags) = (entry.file_name(), AtFlags::SYMLINK_NOFOLLOW);
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    let inner =
                        Some(path.join(name)).filter(|it| it.as_os_str().len() < MAX_PATH_BYTES);
                    pending.extend(inner.map(|inner| (device, inner)));
                } else {
                    let file = SharedFile::at(&directory, name.as_ref(), &path.join(&name), flags);
                    files.extend(file.filter(|file| file.id.0 == device && file.bytes > 0));
                }
            }
        }
        files
    }
}
