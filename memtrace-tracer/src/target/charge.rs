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
    /// The files that are locked into memory or lie on a ramfs. They are no part of `cache`.
    pub(crate) locked: u64,
    pub(crate) sockets: u64,
    /// The kernel's own memory by its use, with whether the kernel can reclaim it.
    pub(crate) kernel: Vec<(&'static str, u64, bool)>,
    pub(crate) swapped: u64,
    pub(crate) limit: Option<u64>,
    /// What other cgroups under the same limit hold, and the kernel cannot reclaim.
    pub(crate) neighbours: u64,
}

/// The figure so named in a file of names and numbers, or 0.
pub(super) fn figure(text: &str, name: &str) -> u64 {
    let values = text.lines().filter_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
    values.filter_map(|value| value.parse().ok()).next().unwrap_or(0)
}

/// The cached files that the kernel can reclaim, and those that are on none of its lists for that.
fn divide_cache([files, shared, active, inactive, unevictable]: [u64; 5]) -> (u64, u64) {
    let cache = files.saturating_sub(shared);
    let locked = cache.saturating_sub(active.saturating_add(inactive)).min(unevictable);
    (cache - locked, locked)
}

impl Charge {
    /// From version 2's `memory.current`, `memory.stat` and `memory.swap.current`.
    pub(super) fn unified(total: u64, stat: &str, swapped: u64) -> Self {
        let figure = |name| figure(stat, name);
        let (cache, locked) = divide_cache(
            ["file", "shmem", "active_file", "inactive_file", "unevictable"].map(figure),
        );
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
            cache,
            locked,
            inactive_cache: figure("inactive_file"),
            sockets: figure("sock"),
            kernel,
            swapped,
            ..Self::default()
        }
    }

    /// From version 1's `memory.usage_in_bytes`, `memory.stat` and `memory.kmem.usage_in_bytes`.
    /// Sockets have a counter of their own there, and are no part of the charge.
    pub(super) fn legacy(total: u64, stat: &str, kernel: u64) -> Self {
        let figure = |name| figure(stat, name);
        let (cache, locked) = divide_cache(
            [
                "total_cache",
                "total_shmem",
                "total_active_file",
                "total_inactive_file",
                "total_unevictable",
            ]
            .map(figure),
        );
        Self {
            total,
            anonymous: figure("total_rss"),
            anonymous_huge: figure("total_rss_huge"),
            shared: figure("total_shmem"),
            cache,
            locked,
            inactive_cache: figure("total_inactive_file"),
            sockets: 0,
            kernel: vec![(Part::UNDIVIDED_KERNEL, kernel, false)],
            swapped: figure("total_swap"),
            ..Self::default()
        }
    }

    /// What the kernel cannot reclaim, and is no process's own memory.
    pub(crate) fn beside_processes(&self) -> u64 {
        let kernel = self.kernel.iter().filter(|&&(_, _, is_reclaimable)| !is_reclaimable);
        kernel
            .map(|&(_, bytes, _)| bytes)
            .chain([self.shared, self.sockets, self.locked])
            .fold(0, u64::saturating_add)
    }

    pub(crate) fn usage(&self) -> Usage {
        let unreclaimable_bytes =
            self.anonymous.saturating_add(self.beside_processes()).min(self.total);
        Usage {
            bytes: self.total,
            working_set_bytes: self.total.saturating_sub(self.inactive_cache),
            unreclaimable_bytes,
            limit_bytes: self.limit,
            room_bytes: self
                .limit
                .map(|it| it.saturating_sub(unreclaimable_bytes.saturating_add(self.neighbours))),
        }
    }

    /// Takes away the charge of a cgroup that lies below this one.
    pub(crate) fn subtract(&mut self, inner: &Self) {
        let kernel =
            self.kernel.iter_mut().zip(&inner.kernel).map(|(own, inner)| (&mut own.1, inner.1));
        let others = [
            (&mut self.total, inner.total),
            (&mut self.anonymous, inner.anonymous),
            (&mut self.anonymous_huge, inner.anonymous_huge),
            (&mut self.shared, inner.shared),
            (&mut self.cache, inner.cache),
            (&mut self.inactive_cache, inner.inactive_cache),
            (&mut self.locked, inner.locked),
            (&mut self.sockets, inner.sockets),
            (&mut self.swapped, inner.swapped),
        ];
        kernel.chain(others).for_each(|(own, inner)| *own = own.saturating_sub(inner));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_cache_that_is_on_the_kernels_lists_can_be_reclaimed() {
        let stat =
            "anon 100\nfile 900\nshmem 200\nactive_file 150\ninactive_file 250\nunevictable 340\n";
        let usage =
            Charge { limit: Some(2000), neighbours: 50, ..Charge::unified(1000, stat, 0) }.usage();
        assert_eq!(
            (usage.working_set_bytes, usage.unreclaimable_bytes, usage.room_bytes),
            (750, 600, Some(1350))
        );
    }
}
