//! The files that live in memory: those on a tmpfs, memfds, and shared segments. The kernel charges
//! their pages to a cgroup whether or not any process maps them, and cannot drop them.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use memtrace_binary::memory_file;
use procfs_core::process::MountInfo;

use super::maps::without_deleted;
use super::process::Process;
use super::regions::Region;

/// A process's descriptors past this many are not looked at, and nor are a tmpfs's entries.
const MAX_ENTRIES: usize = 1 << 16;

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
    fn new(path: &Path, metadata: &Metadata) -> Self {
        let path = path.to_string_lossy();
        let name = match &*path {
            _ if Some(metadata.dev()) != internal_device() && metadata.nlink() == 0 => {
                format!("{path} (deleted)")
            }
            _ if Some(metadata.dev()) != internal_device() => path.into_owned(),
            "/dev/zero" => "anonymous shared memory".to_owned(),
            segment if segment.starts_with("/SYSV") => "System V segment".to_owned(),
            memfd => memfd.trim_start_matches('/').to_owned(),
        };
        let (id, bytes) = ((metadata.dev(), metadata.ino()), metadata.blocks().saturating_mul(512));
        Self { id, name, bytes, modified: metadata.mtime() }
    }

    /// The file behind a mapping. Its size stays 0 if memtrace may not look at it.
    pub(crate) fn behind(process: &Process, region: &Region) -> Self {
        let (path, id) = (&region.mapping.path, (region.device, region.mapping.inode));
        match fs::metadata(process.link_to(&region.mapping)) {
            Ok(metadata) => Self { id, ..Self::new(path, &metadata) },
            Err(_) => Self { id, name: path.to_string_lossy().into_owned(), bytes: 0, modified: 0 },
        }
    }
}

impl MemoryMounts {
    pub(crate) fn of(process: &Process) -> Self {
        let text = fs::read(process.path("mountinfo")).unwrap_or_default();
        let mounts = String::from_utf8_lossy(&text).into_owned();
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

    /// The files in memory that the process has open, each with the link that leads to it.
    pub(crate) fn open_files(&self, process: &Process) -> Vec<(PathBuf, SharedFile)> {
        let descriptors = fs::read_dir(process.path("fd")).into_iter().flatten().flatten();
        let files = descriptors.take(MAX_ENTRIES).filter_map(|entry| {
            let (link, target) = (entry.path(), fs::read_link(entry.path()).ok()?);
            let path = Path::new(without_deleted(target.as_os_str()));
            // Any other file may be on a server that never answers, so it is not even asked for its device.
            let may_be = path.to_string_lossy().starts_with("/memfd:")
                || self.0.iter().any(|(_, point)| path.starts_with(point));
            let metadata = may_be.then(|| fs::metadata(&link).ok())??;
            (metadata.is_file() && self.has_device(metadata.dev()))
                .then(|| (link, SharedFile::new(path, &metadata)))
        });
        files.collect()
    }

    /// The files on these mounts that hold anything. No link is followed, and no other mount entered.
    pub(crate) fn listed_files(&self, process: &Process) -> Vec<SharedFile> {
        let Ok(root) = process.root() else { return Vec::new() };
        let (mut files, mut pending, mut entries) = (Vec::new(), self.0.clone(), 0..MAX_ENTRIES);
        while let Some((device, path)) = pending.pop().filter(|_| entries.next().is_some()) {
            let Ok(listing) = root.list(&path, device) else { continue };
            for (entry, _) in listing.flatten().zip(&mut entries) {
                match entry.file_type() {
                    Ok(kind) if kind.is_dir() => {
                        pending.push((device, path.join(entry.file_name())))
                    }
                    Ok(kind) if kind.is_file() => {
                        let metadata = entry
                            .metadata()
                            .ok()
                            .filter(|it| it.dev() == device && it.blocks() > 0);
                        files.extend(
                            metadata.map(|it| SharedFile::new(&path.join(entry.file_name()), &it)),
                        );
                    }
                    _ => {}
                }
            }
        }
        files
    }
}
