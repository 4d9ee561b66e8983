//! What the kernel charges to a cgroup, in the same terms for both versions of cgroups.

use memtrace_profile::survey::{Part, Usage};

/// The figures are bytes, and cover the cgroups below too.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Charge {
    pub(crate) total: u64,
    pub(crate) anonymous: u64,
    pub(crate) anonymous_huge: u64,
    pub(crate) shared: u64,
    /// The page cache, without the shared memory that the kernel counts as a part of it.
    pub(crate) cache: u64,
    pub(crate) inactive_cache: u64,
    pub(crate) sockets: u64,
    /// The kernel's own memory by its use, with whether the kernel can reclaim it.
    pub(crate) kernel: Vec<(&'static str, u64, bool)>,
    pub(crate) swapped: u64,
    pub(crate) limit: Option<u64>,
}

/// The figure so named in a file of names and numbers, or 0.
pub(super) fn figure(text: &str, name: &str) -> u64 {
    let values = text.lines().filter_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
    values.filter_map(|value| value.parse().ok()).next().unwrap_or(0)
}

impl Charge {
    /// From version 2's `memory.current`, `memory.stat` and `memory.swap.current`.
    pub(super) fn unified(total: u64, stat: &str, swapped: u64) -> Self {
        let figure = |name| figure(stat, name);
        let mut kernel = vec![
            ("cached directory entries and inodes", figure("slab_reclaimable"), true),
            ("other objects", figure("slab_unreclaimable"), false),
            ("page tables", figure("pagetables"), false),
            ("stacks of threads", figure("kernel_stack"), false),
            ("compressed swap", figure("zswap"), false),
        ];
        let named = kernel.iter().map(|&(_, bytes, _)| bytes).fold(0, u64::saturating_add);
        kernel.push((
            "pipes, BPF maps and other buffers",
            figure("kernel").saturating_sub(named),
            false,
        ));
        Self {
            total,
            anonymous: figure("anon"),
            anonymous_huge: figure("anon_thp"),
            shared: figure("shmem"),
            cache: figure("file").saturating_sub(figure("shmem")),
            inactive_cache: figure("inactive_file"),
            sockets: figure("sock"),
            kernel,
            swapped,
            limit: None,
        }
    }

    /// From version 1's `memory.usage_in_bytes`, `memory.stat` and `memory.kmem.usage_in_bytes`.
    /// Sockets have a counter of their own there, and are no part of the charge.
    pub(super) fn legacy(total: u64, stat: &str, kernel: u64) -> Self {
        let figure = |name| figure(stat, name);
        Self {
            total,
            anonymous: figure("total_rss"),
            anonymous_huge: figure("total_rss_huge"),
            shared: figure("total_shmem"),
            cache: figure("total_cache").saturating_sub(figure("total_shmem")),
            inactive_cache: figure("total_inactive_file"),
            sockets: 0,
            kernel: vec![(Part::UNDIVIDED_KERNEL, kernel, false)],
            swapped: figure("total_swap"),
            limit: None,
        }
    }

    /// What the kernel cannot reclaim, and is no process's own memory.
    pub(crate) fn beside_processes(&self) -> u64 {
        let kernel = self.kernel.iter().filter(|&&(_, _, is_reclaimable)| !is_reclaimable);
        kernel
            .map(|&(_, bytes, _)| bytes)
            .chain([self.shared, self.sockets])
            .fold(0, u64::saturating_add)
    }

    pub(crate) fn usage(&self) -> Usage {
        Usage {
            bytes: self.total,
            working_set_bytes: self.total.saturating_sub(self.inactive_cache),
            unreclaimable_bytes: self
                .anonymous
                .saturating_add(self.beside_processes())
                .min(self.total),
            limit_bytes: self.limit,
        }
    }
}
