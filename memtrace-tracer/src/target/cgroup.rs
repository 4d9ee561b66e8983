//! What a process's cgroup tells: its container, its limits, and whether it is frozen.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use super::cgroup_mounts::{self, MOUNTS};
use super::memory_cgroup::MemoryCgroup;
use super::process::Process;
use crate::model::Pid;

/// Version 1 writes "no limit" as a number just under 2^63.
pub(super) const NO_LIMIT: u64 = 1 << 62;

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
            cgroup_of(&membership, "memory").and_then(|(_, path)| container_id(path, is_apart));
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

    /// The tightest memory limit of memtrace's own cgroup and of those above it, if any is set.
    pub fn own_memory_limit() -> Option<u64> {
        let own = Process::open(Pid::own()).ok()?;
        Self::of(&own).limit(&own).bytes()
    }

    /// The cgroup to which the process's memory is charged, if it can be seen and is not the root.
    pub(crate) fn of_memory(&self, process: &Process) -> Option<MemoryCgroup> {
        let (is_unified, path) = cgroup_of(&self.membership, "memory")?;
        let mount = if is_unified { "" } else { "memory" };
        // A container has its own cgroup mounted, though none of those above it.
        let own_mount = || vec![process.path(&format!("root{MOUNTS}")).join(mount)];
        let directories = cgroup_mounts::directories(mount, path, self.container.is_some());
        MemoryCgroup::innermost(&directories.unwrap_or_else(own_mount), is_unified)
    }

    pub(crate) fn limit(&self, process: &Process) -> MemoryLimit {
        MemoryLimit(self.open(process, "memory", ["memory.limit_in_bytes", "memory.max"]))
    }

    /// The largest share of its limit that the anonymous and shared memory of this cgroup, or of one
    /// above it, takes; and that limit.
    pub fn fullness(&self, process: &Process) -> Option<(f64, u64)> {
        let used = |file: File| read_text(file).map(|stat| undroppable_bytes(&stat));
        // The root of the unified hierarchy, which comes last, has no limit.
        let levels =
            self.limit(process).0.into_iter().zip(self.open(process, "memory", ["memory.stat"; 2]));
        let levels = levels.filter_map(|(limit, stat)| read_limit(&limit).zip(used(stat)));
        levels
            .map(|(limit, used)| (used as f64 / limit as f64, limit))
            .max_by(|a, b| a.0.total_cmp(&b.0))
    }

    /// How much more memory the process can be charged, once the kernel has dropped cached files.
    pub(crate) fn headroom(&self, process: &Process) -> Option<u64> {
        let cached = |stat: String| {
            // Version 1 has each figure for the cgroup alone, and with `total_` for all below it too.
            let figure = |name: &str| {
                let lines = stat.lines().map(|line| line.trim_start_matches("total_"));
                lines.filter_map(|line| line.strip_prefix(name)?.parse::<u64>().ok()).max()
            };
            figure("active_file ").unwrap_or(0) + figure("inactive_file ").unwrap_or(0)
        };
        let usages = self.open(process, "memory", ["memory.usage_in_bytes", "memory.current"]);
        let stats = self.open(process, "memory", ["memory.stat"; 2]);
        let levels = self.limit(process).0.into_iter().zip(usages).zip(stats);
        let rooms = levels.filter_map(|((limit, usage), stat)| {
            let (limit, usage) = (read_limit(&limit)?, read_limit(&usage)?);
            Some((limit + cached(read_text(stat)?)).saturating_sub(usage))
        });
        rooms.min()
    }

    /// The tightest CPU quota of the cgroup and those above it, in cores.
    pub(crate) fn cpu_quota(&self, process: &Process) -> Option<f64> {
        let texts = |names| self.open(process, "cpu", names).into_iter().map(read_text);
        // Version 2 has the quota and then the period in one file.
        let levels =
            texts(["cpu.cfs_quota_us", "cpu.max"]).zip(texts(["cpu.cfs_period_us", "cpu.max"]));
        let quotas = levels.filter_map(|(quota, period)| {
            let quota: u64 = quota?.split_whitespace().next()?.parse().ok()?;
            let period: u64 = period?.split_whitespace().last()?.parse().ok()?;
            Some(quota as f64 / period.max(1) as f64)
        });
        quotas.min_by(f64::total_cmp)
    }

    /// Whether the cgroup, or one above it, has been frozen, as `docker pause` does.
    pub(crate) fn is_frozen(&self, process: &Process) -> bool {
        // Each row has a hierarchy's controllers, its mount, a file, and that file's line when frozen.
        const SIGNS: [(&str, &str, &str, &str); 3] = [
            ("", "", "cgroup.events", "frozen 1"),
            ("", "unified", "cgroup.events", "frozen 1"),
            ("freezer", "freezer", "freezer.state", "FROZEN"),
        ];
        SIGNS.into_iter().any(|(hierarchy, mount, file, sign)| {
            let path = self.paths().find(|&(controllers, _)| controllers == hierarchy);
            let files = path.map(|(_, path)| self.open_upward(process, mount, path, file));
            let text = files.and_then(|files| read_text(files.into_iter().next()?));
            text.is_some_and(|text| text.lines().any(|line| line == sign))
        })
    }

    /// Opens a file of a controller, given its names in versions 1 and 2.
    fn open(&self, process: &Process, controller: &str, [legacy, unified]: [&str; 2]) -> Vec<File> {
        match cgroup_of(&self.membership, controller) {
            Some((true, path)) => self.open_upward(process, "", path, unified),
            Some((false, path)) => self.open_upward(process, controller, path, legacy),
            None => Vec::new(),
        }
    }

    /// Opens a file of the cgroup at `path`, and the same file of each cgroup above it. `mount` is the
    /// hierarchy's directory under `/sys/fs/cgroup`.
    fn open_upward(&self, process: &Process, mount: &str, path: &str, file: &str) -> Vec<File> {
        match cgroup_mounts::directories(mount, path, self.container.is_some()) {
            Some(directories) => {
                directories.iter().filter_map(|it| File::open(it.join(file)).ok()).collect()
            }
            // A container has its own cgroup mounted, though none of those above it. A privileged one
            // has the host's root there instead, which has no limits.
            None => {
                let path = Path::new(MOUNTS).join(mount).join(file);
                process.root().and_then(|root| root.open(&path)).into_iter().collect()
            }
        }
    }
}

/// The memory in a `memory.stat` that the kernel cannot drop to make room, as it can cached files.
fn undroppable_bytes(stat: &str) -> u64 {
    // Version 1 has a plain `shmem` too, which leaves out the cgroups below.
    let names =
        if stat.contains("total_rss ") { ["total_rss", "total_shmem"] } else { ["anon", "shmem"] };
    let figures = stat.lines().filter_map(|line| line.split_once(' '));
    let wanted = figures.filter(|(name, _)| names.contains(name));
    wanted.filter_map(|(_, bytes)| bytes.parse().ok()).fold(0, u64::saturating_add)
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

/// Whether a controller is in the unified hierarchy, and the process's path in its hierarchy.
pub(super) fn cgroup_of<'a>(membership: &'a str, controller: &str) -> Option<(bool, &'a str)> {
    let legacy = hierarchies(membership)
        .find(|(controllers, _)| controllers.split(',').any(|name| name == controller));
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
    fn shared_memory_fills_a_cgroup_in_either_version() {
        assert_eq!(undroppable_bytes("anon 30\nfile 900\nshmem 400\nanon_thp 8\n"), 430);
        assert_eq!(undroppable_bytes("rss 1\nshmem 2\ntotal_rss 30\ntotal_shmem 400\n"), 430);
    }

    #[test]
    fn a_hybrid_host_keeps_memory_in_the_old_hierarchy() {
        assert_eq!(cgroup_of("4:cpu,memory:/a\n0::/b\n", "memory"), Some((false, "/a")));
        assert_eq!(cgroup_of("0::/b\n", "memory"), Some((true, "/b")));
    }
}
