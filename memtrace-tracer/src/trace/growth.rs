//! Tells how much a process's anonymous memory has grown, and how much of that lies in a heap that a
//! runtime collects itself, such as Java's.

use memtrace_common::address::Address;
use memtrace_profile::trace::Levels;
use procfs_core::FromRead;
use procfs_core::process::MemoryMaps;

use crate::runtime::Runtimes;
use crate::target::Process;

/// Reading `smaps` walks all of a process's page tables. So it waits until the process has grown by this
/// much, and by an eighth of its growth so far.
const STEP_BYTES: u64 = 4 << 20;

pub(super) struct Growth {
    anonymous_at_start: u64,
    /// The growth of all anonymous memory when the runtime's heap was last read.
    at_reading: u64,
    /// What that heap is taken to have had when the trace began.
    managed_at_start: Option<u64>,
    most_managed: u64,
}

impl From<&Levels> for Growth {
    fn from(start: &Levels) -> Self {
        Self {
            anonymous_at_start: anonymous(start),
            at_reading: 0,
            managed_at_start: None,
            most_managed: 0,
        }
    }
}

impl Growth {
    /// The growth of all anonymous memory, and the most that the runtime's heap has grown by.
    pub(super) fn follow(
        &mut self,
        now: &Levels,
        process: &Process,
        runtimes: &Runtimes,
    ) -> (u64, u64) {
        let growth = anonymous(now).saturating_sub(self.anonymous_at_start);
        if growth > self.at_reading + STEP_BYTES.max(self.at_reading / 8)
            && runtimes.has_managed_heap()
        {
            self.at_reading = growth;
            // Any growth before the first reading is put down to the heap. So is all, if the reading fails.
            let managed = resident(process, runtimes).map_or(growth, |resident| {
                let at_start = self.managed_at_start.get_or_insert(resident.saturating_sub(growth));
                resident.saturating_sub(*at_start)
            });
            self.most_managed = self.most_managed.max(managed);
        }
        (growth, self.most_managed)
    }
}

fn anonymous(levels: &Levels) -> u64 {
    levels.anonymous_bytes + levels.swapped_bytes
}

fn resident(process: &Process, runtimes: &Runtimes) -> Option<u64> {
    let mappings = MemoryMaps::from_file(process.path("smaps")).ok().filter(|all| all.len() > 0)?;
    let managed = mappings.iter().filter(|mapping| runtimes.manages(Address(mapping.address.0)));
    Some(
        managed
            .flat_map(|it| ["Anonymous", "Swap"].map(|name| it.extension.map.get(name)))
            .flatten()
            .sum(),
    )
}
