//! The most memory that the daemon can have, of which answers get their shares.

use memtrace_tracer::Cgroup;
use procfs_core::{FromRead, Meminfo};

/// The tightest limit of the daemon's cgroup and of those above it, or else the machine's memory.
/// It is read anew each time, since a limit can be changed while the daemon runs.
pub(super) fn memory_ceiling() -> usize {
    let machine = Meminfo::from_file("/proc/meminfo").map(|info| info.mem_total);
    Cgroup::own_memory_limit().into_iter().chain(machine).min().map_or(usize::MAX, |it| it as usize)
}
