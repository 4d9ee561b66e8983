//! The most memory that the daemon can have, of which answers get their shares.

use std::fs;
use std::path::Path;

use memtrace_tracer::{Cgroup, Pid, Process};
use procfs_core::{FromRead, Meminfo};

/// The tightest limit of the daemon's cgroup and of those above it, or else the machine's memory.
/// It is read anew each time, since a limit can be changed while the daemon runs.
pub(super) fn memory_ceiling() -> usize {
    let cgroup = Process::open(Pid::own()).map(|own| Cgroup::of(&own)).unwrap_or_default();
    let limits = cgroup.paths().filter_map(|(controllers, path)| {
        let (mount, file) = match controllers {
            "" => ("/sys/fs/cgroup", "memory.max"),
            _ if controllers.split(',').any(|name| name == "memory") => {
                ("/sys/fs/cgroup/memory", "memory.limit_in_bytes")
            }
            _ => return None,
        };
        // A container has its own cgroup at the top of the mount, which is the last of the ancestors.
        let levels = Path::new(path.trim_start_matches('/')).ancestors();
        let files = levels.map(|level| Path::new(mount).join(level).join(file));
        files.filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok()).min()
    });
    let machine = Meminfo::from_file("/proc/meminfo").map(|info| info.mem_total as usize);
    limits.chain(machine).min().unwrap_or(usize::MAX)
}
