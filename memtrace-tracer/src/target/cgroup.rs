//! What a process's cgroup tells: its container, its memory limit, and whether it is frozen.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use super::process::Process;

/// Version 1 writes "no limit" as a number just under 2^63.
const NO_LIMIT: u64 = 1 << 62;

#[derive(Default)]
pub struct Cgroup {
    /// The text of `/proc/PID/cgroup`.
    membership: String,
    container: Option<String>,
}

/// The files that hold the limits of a cgroup, and of each above it.
pub(crate) struct MemoryLimit(Vec<File>);

impl Cgroup {
    pub fn of(process: &Process) -> Self {
        let membership = fs::read_to_string(process.path("cgroup")).unwrap_or_default();
        let is_foreign = |namespace: &str| {
            let inode = |path: PathBuf| fs::metadata(path).map(|metadata| metadata.ino()).ok();
            inode(process.path(namespace)) != inode(Path::new("/proc/self").join(namespace))
        };
        let is_apart = is_foreign("ns/pid")
            && is_foreign("ns/mnt")
            && fs::read_to_string("/proc/self/cgroup").is_ok_and(|own| own != membership);
        let container =
            memory_cgroup(&membership).and_then(|(_, path)| container_id(path, is_apart));
        Self { membership, container }
    }

    /// The ID of the container that the process runs in.
    pub fn container(&self) -> Option<&str> {
        self.container.as_deref()
    }

    /// The controllers of each hierarchy, and the cgroup's path there. The unified hierarchy lists no
    /// controllers.
    pub fn paths(&self) -> impl Iterator<Item = (&str, &str)> {
        hierarchies(&self.membership)
    }

    pub(crate) fn limit(&self, process: &Process) -> MemoryLimit {
        MemoryLimit(self.open(process, ["memory.limit_in_bytes", "memory.max"]))
    }

    /// The largest share of its limit that the anonymous memory of this cgroup, or of one above it, takes;
    /// and that limit.
    pub fn fullness(&self, process: &Process) -> Option<(f64, u64)> {
        let anonymous = |file: File| {
            read_text(file)?.lines().find_map(|line| {
                line.strip_prefix("anon ").or(line.strip_prefix("total_rss "))?.parse::<u64>().ok()
            })
        };
        // The root of the unified hierarchy, which comes last, has no limit.
        let levels = self.limit(process).0.into_iter().zip(self.open(process, ["memory.stat"; 2]));
        let levels = levels.filter_map(|(limit, stat)| read_limit(&limit).zip(anonymous(stat)));
        levels
            .map(|(limit, used)| (used as f64 / limit as f64, limit))
            .max_by(|a, b| a.0.total_cmp(&b.0))
    }

    /// Whether the cgroup, or one above it, has been frozen, as `docker pause` does.
    pub(crate) fn is_frozen(&self, process: &Process) -> bool {
        // Each row has a hierarchy's controllers, its mount, a file, and that file's line when frozen.
        const SIGNS: [(&str, &str, &str, &str); 3] = [
            ("", "/sys/fs/cgroup", "cgroup.events", "frozen 1"),
            ("", "/sys/fs/cgroup/unified", "cgroup.events", "frozen 1"),
            ("freezer", "/sys/fs/cgroup/freezer", "freezer.state", "FROZEN"),
        ];
        SIGNS.into_iter().any(|(hierarchy, mount, file, sign)| {
            let path = self.paths().find(|&(controllers, _)| controllers == hierarchy);
            let files = path.map(|(_, path)| self.open_upward(process, mount, path, file));
            let text = files.and_then(|files| read_text(files.into_iter().next()?));
            text.is_some_and(|text| text.lines().any(|line| line == sign))
        })
    }

    /// Opens a file of the memory controller, given its names in versions 1 and 2.
    fn open(&self, process: &Process, [legacy, unified]: [&str; 2]) -> Vec<File> {
        match memory_cgroup(&self.membership) {
            Some((true, path)) => self.open_upward(process, "/sys/fs/cgroup", path, unified),
            Some((false, path)) => self.open_upward(process, "/sys/fs/cgroup/memory", path, legacy),
            None => Vec::new(),
        }
    }

    /// Opens a file of the cgroup at `path`, and the same file of each cgroup above it.
    fn open_upward(&self, process: &Process, mount: &str, path: &str, file: &str) -> Vec<File> {
        let (mount, own) = (Path::new(mount), Path::new(path.trim_start_matches('/')));
        // From inside a pod, no other pod's cgroup can be seen. But a container has its own mounted.
        if path.starts_with("/..") || self.container.is_some() && !mount.join(own).exists() {
            let opened = process.root().and_then(|root| root.open(&mount.join(file)));
            return opened.into_iter().collect();
        }
        let controlled = own.ancestors().map(|directory| mount.join(directory).join(file));
        controlled.filter_map(|path| File::open(path).ok()).collect()
    }
}

fn read_text(file: File) -> Option<String> {
    io::read_to_string(file.take(1 << 16)).ok()
}

impl MemoryLimit {
    /// The tightest of the limits, if any is set.
    pub(crate) fn bytes(&self) -> Option<u64> {
        self.0.iter().filter_map(read_limit).min()
    }
}

fn read_limit(file: &File) -> Option<u64> {
    let mut line = [0; 32];
    let length = file.read_at(&mut line, 0).ok()?;
    str::from_utf8(&line[..length]).ok()?.trim().parse().ok().filter(|&limit| limit < NO_LIMIT)
}

fn hierarchies(membership: &str) -> impl Iterator<Item = (&str, &str)> {
    membership.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'))
}

/// Whether the memory controller is in the unified hierarchy, and the path there.
pub(super) fn memory_cgroup(membership: &str) -> Option<(bool, &str)> {
    let legacy = hierarchies(membership)
        .find(|(controllers, _)| controllers.split(',').any(|name| name == "memory"));
    let (controllers, path) = legacy
        .or_else(|| hierarchies(membership).find(|(controllers, _)| controllers.is_empty()))?;
    Some((controllers.is_empty(), path))
}

/// Docker, CRI-O and Kubernetes put 64 hex digits in the path. Plain containerd and runc end it with
/// a name, which is taken for an ID if the process has namespaces of its own.
pub(super) fn container_id(path: &str, is_apart: bool) -> Option<String> {
    let is_id = |word: &&str| word.len() == 64 && word.bytes().all(|byte| byte.is_ascii_hexdigit());
    let name = || path.rsplit('/').next().filter(|name| is_apart && !matches!(*name, "" | ".."));
    // The monitor of a CRI-O or podman container has its ID, and is not in it.
    let id = path.rsplit(['/', '-', '.', ':']).find(is_id).or_else(name);
    id.filter(|_| !path.contains("conmon-")).map(str::to_owned)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_container_is_found_under_any_runtime() {
        let id = "0123456789abcdef".repeat(4);
        for path in [
            format!("/docker/{id}"),
            format!("/../../burstable/pod1-2/{id}"),
            format!("/kubepods.slice/kubepods-pod1_2.slice/cri-containerd-{id}.scope"),
        ] {
            assert_eq!(container_id(&path, false), Some(id.clone()));
        }
        assert_eq!(container_id("/default/web", true).as_deref(), Some("web"));
        assert_eq!(container_id("/system.slice/nginx.service", false), None);
    }

    #[test]
    fn a_hybrid_host_keeps_memory_in_the_old_hierarchy() {
        assert_eq!(memory_cgroup("4:cpu,memory:/a\n0::/b\n"), Some((false, "/a")));
        assert_eq!(memory_cgroup("0::/b\n"), Some((true, "/b")));
    }
}
