//! What a process's cgroup tells: its container, and its memory limit.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::Process;

/// Version 1 writes "no limit" as a number just under 2^63.
const NO_LIMIT: u64 = 1 << 62;

#[derive(Default)]
pub(crate) struct Cgroup {
    pub(crate) container: Option<String>,
    /// Of the cgroup and of each above it.
    limit_files: Vec<PathBuf>,
}

impl Cgroup {
    pub(crate) fn of(process: &Process) -> Self {
        let membership = fs::read_to_string(process.path("cgroup")).unwrap_or_default();
        let Some((is_unified, path)) = memory_cgroup(&membership) else {
            return Self::default();
        };
        let is_foreign = |namespace: &str| {
            let inode = |path: PathBuf| fs::metadata(path).map(|metadata| metadata.ino()).ok();
            inode(process.path(namespace)) != inode(Path::new("/proc/self").join(namespace))
        };
        let own = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let is_apart = is_foreign("ns/pid") && is_foreign("ns/mnt") && own != membership;
        let (mount, file) = match is_unified {
            true => ("/sys/fs/cgroup", "memory.max"),
            false => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes"),
        };
        let directories = Path::new(path.trim_start_matches('/')).ancestors();
        Self {
            container: container_id(path, is_apart),
            limit_files: directories
                .map(|directory| Path::new(mount).join(directory).join(file))
                .collect(),
        }
    }

    pub(crate) fn memory_limit(&self) -> Option<u64> {
        let limits = self
            .limit_files
            .iter()
            .filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok());
        limits.filter(|&limit| limit < NO_LIMIT).min()
    }
}

/// Whether the memory controller is in the unified hierarchy, and the path there.
fn memory_cgroup(membership: &str) -> Option<(bool, &str)> {
    let hierarchies =
        || membership.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    let legacy =
        hierarchies().find(|(controllers, _)| controllers.split(',').any(|name| name == "memory"));
    let (controllers, path) =
        legacy.or_else(|| hierarchies().find(|(controllers, _)| controllers.is_empty()))?;
    Some((controllers.is_empty(), path))
}

/// Docker, CRI-O and Kubernetes put 64 hex digits in the path. Plain containerd and runc end it with
/// a name, which is taken for an ID if the process has namespaces of its own.
fn container_id(path: &str, is_apart: bool) -> Option<String> {
    let is_id = |word: &&str| word.len() == 64 && word.bytes().all(|byte| byte.is_ascii_hexdigit());
    let name = || path.rsplit('/').next().filter(|name| is_apart && !matches!(*name, "" | ".."));
    path.rsplit(['/', '-', '.', ':']).find(is_id).or_else(name).map(str::to_owned)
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
