//! Makes the tree of a cgroup from its charge and its processes. The parts always add up to the charge.

use std::collections::{HashMap, HashSet};

use memtrace_profile::survey::{Kind, Part, Survey};
use memtrace_profile::{time, units};

use super::amounts::Measure;
use super::inventory::Inventory;
use super::listing;
use super::unit::Unit;
use crate::model::Pid;
use crate::target::{Charge, MemoryMounts, Process, Resident, SharedFile, page_bytes};

/// The kernel charges a cgroup this many pages at once on each processor, and hands them out later.
/// Its statistics lag by as much again.
const BATCH_PAGES: u64 = 2 * 64;
/// Less shared memory than this is not worth a search for its files.
const MIN_SHARED_BYTES: u64 = 64 << 10;
/// The files in memory are looked for in this many of a cgroup's processes.
const MAX_SEARCHED: usize = 64;

/// A cgroup's survey, while its processes are being added.
pub(super) struct Group {
    charge: Charge,
    /// The shared memory that is charged to its pod, and to none of that pod's live containers.
    left_behind: u64,
    at_ms: time::UnixMs,
    /// The processes that have been looked into, and then those that have only a total.
    surveyed: Vec<Part>,
    measured: Vec<Part>,
    /// The files in memory that a process maps or has open, with whether its own part counts the file.
    files: HashMap<(u64, u64), (SharedFile, bool)>,
    /// The files on the processes' tmpfs mounts that may be the cgroup's.
    listed: Vec<SharedFile>,
    notices: Vec<String>,
}

impl Group {
    pub(super) fn new(charge: Charge) -> Self {
        let (surveyed, measured, files, listed, notices) = Default::default();
        Self {
            charge,
            left_behind: 0,
            at_ms: time::now(),
            surveyed,
            measured,
            files,
            listed,
            notices,
        }
    }

    /// Whether the `members` have more anonymous memory than the cgroup is charged for. That is so if
    /// they share pages, and if one was moved here with pages that are charged elsewhere.
    pub(super) fn is_outweighed_by(&self, members: impl Iterator<Item = Process>) -> bool {
        let anonymous: u64 = members.filter_map(|process| anonymous_bytes(&process)).sum();
        anonymous > self.charge.anonymous + self.charge.anonymous / 100 + slack()
    }

    /// Adds a process whose anonymous memory has changed by `change` since it was looked into.
    pub(super) fn add_surveyed(&mut self, inventory: &Inventory, change: i64) {
        let mut tree = inventory.tree(Measure::Charged);
        match u64::try_from(change) {
            Ok(0) => {}
            Ok(growth) => {
                let added = tree.parts.push_mut(Part::new(Kind::Unexplained, Part::ADDED, growth));
                tree.bytes += added.bytes;
            }
            Err(_) => tree.scale_to(tree.bytes.saturating_add_signed(change)),
        }
        let named = |notice| format!("{} (pid {}): {notice}", tree.name, tree.pid.unwrap_or(0));
        self.notices.extend(inventory.notices().into_iter().map(named));
        self.files.extend(
            inventory.files().map(|(file, is_counted)| (file.id, (file.clone(), is_counted))),
        );
        self.surveyed.push(tree);
    }

    /// Adds a process by its total alone, which reads none of its memory.
    pub(super) fn add_measured(&mut self, process: &Process) {
        let (Some(bytes), Ok(name)) = (anonymous_bytes(process), process.name()) else { return };
        if self.charge.shared >= MIN_SHARED_BYTES && self.measured.len() < MAX_SEARCHED {
            for (_, file) in SharedFile::open_in(process) {
                self.files.entry(file.id).or_insert((file, false));
            }
        }
        self.measured
            .push(Part { pid: Some(process.pid().0), ..Part::new(Kind::Process, name, bytes) });
    }

    /// Adds all the processes as one part.
    pub(super) fn add_counted(&mut self, members: &[Pid]) {
        let huge_bytes = self.charge.anonymous_huge.min(self.charge.anonymous);
        let processes = Part::new(Kind::Process, Part::UNNAMED_PROCESSES, self.charge.anonymous);
        self.measured.push(Part { count: Some(members.len() as u64), huge_bytes, ..processes });
    }

    /// Looks on the tmpfs mounts of `oldest` for the shared memory that no process has open.
    ///
    /// The kernel does not say which cgroup a file is charged to. A container's mounts are its own. A
    /// service shares them with the host, so there only files count that were written in its lifetime.
    pub(super) fn search_mounts(&mut self, oldest: &Process, unit: &Unit) {
        self.left_behind = Some(unit.cgroup.left_in_pod()).filter(|&it| it >= slack()).unwrap_or(0);
        if self.left_behind > 0 {
            let bytes = units::bytes(self.left_behind);
            self.notices.push(format!("an earlier container has left {bytes} of shared memory, which counts against the pod's limit"));
        }
        let open: u64 = self.files.values().map(|(file, _)| file.bytes).sum();
        if (self.charge.shared + self.left_behind).saturating_sub(open) >= MIN_SHARED_BYTES {
            let age = oldest.age().filter(|_| unit.container.is_none());
            let since = age.map_or(0, |age| (time::now() / 1000).saturating_sub(age.as_secs() + 2));
            self.listed = MemoryMounts::of(oldest).listed_files(oldest);
            self.listed.retain(|file| file.modified >= since as i64);
        }
    }

    pub(super) fn finish(mut self, name: &str) -> Survey {
        let counted: u64 = self.files.values().filter(|it| it.1).map(|(file, _)| file.bytes).sum();
        let charge = self.charge.clone();
        let cache = Part::new(Kind::PageCache, "page cache", charge.cache);
        let mut parts = vec![
            self.shared_memory(charge.shared.saturating_sub(counted)),
            Part { reclaimable_bytes: charge.cache, ..cache },
            Part::new(Kind::PageCache, "locked files and ramfs", charge.locked),
            Part::new(Kind::Sockets, "sockets", charge.sockets),
        ];
        let kernel_bytes: u64 = charge.kernel.iter().map(|&(_, bytes, _)| bytes).sum();
        let beside = parts.iter().map(|part| part.bytes).sum::<u64>() + kernel_bytes;
        let room = charge.total.saturating_sub(beside);
        let in_processes = charge.anonymous + counted.min(charge.shared);
        let processes = self.processes(room, in_processes);
        let rest = room - processes.iter().map(|part| part.bytes).sum::<u64>();
        let unitemized = room.saturating_sub(in_processes);
        let in_advance = rest.min(unitemized).min(slack());
        parts.extend(processes);
        parts.push(kernel(&charge, in_advance));
        parts.push(Part::new(Kind::Unexplained, "unexplained", rest - in_advance));
        let mut root = Part::sum(Kind::Cgroup, name, parts);
        root.scale_to(charge.total);
        root.swapped_bytes = root.swapped_bytes.max(charge.swapped);
        self.notices.truncate(MAX_SEARCHED);
        Survey {
            heap: None,
            at_ms: self.at_ms,
            root,
            usage: Some(charge.usage()),
            share_bytes: 0,
            notices: self.notices,
        }
    }

    /// The processes, which take at most `room`. The kernel's statistics give them `anonymous`.
    fn processes(&mut self, room: u64, anonymous: u64) -> Vec<Part> {
        let whole = |parts: &mut Vec<Part>| Part::sum(Kind::Process, "", std::mem::take(parts));
        let (mut surveyed, mut measured) = (whole(&mut self.surveyed), whole(&mut self.measured));
        let excess = surveyed.bytes.saturating_sub(room);
        if excess > room / 50 + slack() {
            self.notices.push(format!(
                "{} of its processes' memory is charged to other cgroups. memtrace could not tell which \
                 pages those are, so it has cut every part in proportion",
                units::bytes(excess)
            ));
        }
        surveyed.scale_to(surveyed.bytes - excess);
        // A total counts a shared page in each process that has it.
        measured.scale_to(measured.bytes.min(anonymous.min(room).saturating_sub(surveyed.bytes)));
        listing::processes([surveyed.parts, measured.parts].concat())
    }

    /// Names as much of the shared memory as files account for. Those that are open come first.
    fn shared_memory(&mut self, bytes: u64) -> Part {
        let part = |name: &str, bytes| Part::new(Kind::SharedMemory, name, bytes);
        let mut open: Vec<&SharedFile> =
            self.files.values().filter(|it| !it.1).map(|it| &it.0).collect();
        open.sort_by_key(|file| (std::cmp::Reverse(file.modified), file.id));
        self.listed.sort_by_key(|file| std::cmp::Reverse(file.bytes));
        let (mut parts, mut left) = (Vec::new(), bytes);
        let mut seen: HashSet<(u64, u64)> = self.files.keys().copied().collect();
        // A file that is being written has grown since the charge was read.
        let margin = slack() + bytes / 8 + self.charge.swapped + self.left_behind;
        for file in open.into_iter().chain(self.listed.iter().filter(|file| seen.insert(file.id))) {
            if file.bytes <= left + margin || self.files.contains_key(&file.id) {
                let size_bytes = (self.left_behind > 0).then_some(file.bytes);
                parts.push(Part { size_bytes, ..part(&file.name, file.bytes.min(left)) });
                left -= file.bytes.min(left);
            }
        }
        parts.retain(|part| part.held_bytes() > 0);
        if parts.is_empty() {
            return part("shared memory and tmpfs", bytes);
        }
        parts.push(part("files that were not found", left));
        listing::largest(Kind::SharedMemory, "shared memory and tmpfs", parts)
    }
}

/// How far the kernel's own figures for a cgroup may disagree.
fn slack() -> u64 {
    static PROCESSORS: std::sync::LazyLock<u64> = std::sync::LazyLock::new(|| {
        let online = nix::unistd::sysconf(nix::unistd::SysconfVar::_NPROCESSORS_ONLN);
        online.ok().flatten().unwrap_or(1) as u64
    });
    *PROCESSORS * BATCH_PAGES * page_bytes()
}

pub(super) fn anonymous_bytes(process: &Process) -> Option<u64> {
    Some(Resident::open(process).ok()?.read()?.1)
}

fn kernel(charge: &Charge, in_advance: u64) -> Part {
    let uses = charge.kernel.iter().copied().chain([(
        "charged in advance, and not used yet",
        in_advance,
        true,
    )]);
    let parts = uses.map(|(name, bytes, is_reclaimable)| Part {
        reclaimable_bytes: if is_reclaimable { bytes } else { 0 },
        ..Part::new(Kind::Kernel, name, bytes)
    });
    Part::sum(Kind::Kernel, "kernel", parts.collect())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn the_parts_add_up_to_the_charge_however_the_figures_disagree(
            [total, anonymous, shared, cache, kernel, surveyed, measured, file] in any::<[u32; 8]>().prop_map(|it| it.map(u64::from)),
        ) {
            let kernel = vec![("", kernel, false)];
            let mut group = Group::new(Charge { total, anonymous, shared, cache, kernel, ..Charge::default() });
            group.surveyed.push(Part::new(Kind::Process, "a", surveyed));
            group.measured.push(Part::new(Kind::Process, "b", measured));
            group.listed.push(SharedFile { id: (1, 1), name: "c".to_owned(), bytes: file, modified: 0 });
            let root = group.finish("").root;
            prop_assert_eq!(root.bytes, total);
            let sum = |part: &Part| part.parts.iter().map(|part| part.bytes).sum::<u64>();
            prop_assert!(root.all().all(|part| part.parts.is_empty() || part.bytes == sum(part)));
        }
    }
}
