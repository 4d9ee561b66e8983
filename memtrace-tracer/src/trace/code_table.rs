//! The kernel's table of a process's code, and how far that has caught up with the process.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use memtrace_common::address::{Address, Bias};
use memtrace_common::frame::CodeRange;
use memtrace_common::walk::RuntimeWalker;

use crate::kernel::{Kernel, Table, TraceSlot};
use crate::model::RangeMap;

/// With this many pages in old tables, the trace waits for the programs and does not wait for a turn.
const MAX_RETIRED_PAGES: usize = 256;

/// The serial numbers of the mappings of code that have been taken in. Two threads may report theirs
/// out of order, and a report may be lost.
#[derive(Default)]
struct Serials {
    /// Every number up to this one has been taken in.
    complete: u64,
    later: BTreeSet<u64>,
}

impl Serials {
    fn add(&mut self, serial: u64) {
        self.later.insert(serial);
        self.add_up_to(self.complete);
    }

    fn add_up_to(&mut self, serial: u64) {
        self.complete = self.complete.max(serial);
        while let Some(&next) = self.later.first().filter(|&&next| next <= self.complete + 1) {
            self.later.remove(&next);
            self.complete = self.complete.max(next);
        }
    }
}

pub(super) struct CodeTable {
    kernel: Arc<Kernel>,
    slot: Arc<TraceSlot>,
    serials: Serials,
    /// What the kernel was last told of the process's runtimes.
    walkers: Vec<RuntimeWalker>,
    current: Option<Table>,
    /// The tables that a program may still be reading, each with the instant at which it was replaced.
    retired: Vec<(Instant, Table)>,
}

impl CodeTable {
    pub(super) fn new(kernel: Arc<Kernel>, slot: Arc<TraceSlot>) -> Self {
        let (serials, walkers) = (Serials::default(), Vec::new());
        Self { kernel, slot, serials, walkers, current: None, retired: Vec::new() }
    }

    pub(super) fn count_event(&mut self, serial: u64) {
        self.serials.add(serial);
    }

    pub(super) fn count_events_up_to(&mut self, serial: u64) {
        self.serials.add_up_to(serial);
    }

    /// Whether every mapping up to this serial number has been taken in.
    pub(super) fn has_all_up_to(&self, serial: u64) -> bool {
        serial <= self.serials.complete
    }

    pub(super) fn walkers(&self) -> &[RuntimeWalker] {
        &self.walkers
    }

    pub(super) fn publish(
        &mut self,
        files: impl Iterator<Item = (Range<Address>, CodeRange)>,
        walkers: Vec<RuntimeWalker>,
        salt: u64,
    ) -> Result<()> {
        self.walkers = walkers;
        let mut ranges = RangeMap::default();
        files.for_each(|(range, code)| _ = ranges.insert(range, code));
        for walker in &self.walkers {
            self.kernel.set_walker(&self.slot, walker)?;
            if let Some((range, marker)) = walker.code() {
                ranges.insert(range, CodeRange::new(marker, Bias(0)));
            }
        }
        let mut entries = vec![(0, CodeRange::NONE.0)];
        for (range, code) in ranges.iter() {
            entries.pop_if(|last| last.0 == range.start.0);
            entries.extend([(range.start.0, code.0), (range.end.0, CodeRange::NONE.0)]);
        }
        let table = self.kernel.pages().store(None, entries.into_iter());
        let table = table.context("no room for the list of its libraries")?;
        self.slot.publish_code(salt, table.root(), self.serials.complete);
        self.retired.extend(self.current.replace(table).map(|old| (Instant::now(), old)));
        if self.retired.iter().map(|(_, old)| old.page_count()).sum::<usize>() > MAX_RETIRED_PAGES {
            self.kernel.wait_for_programs()?;
            self.retired.clear();
        }
        Ok(())
    }

    /// Drops the tables that were replaced before a turn began, since that turn waited for the programs.
    pub(super) fn drop_retired(&mut self, turn_began: Instant) {
        self.retired.retain(|&(replaced, _)| replaced >= turn_began);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn code_is_known_only_up_to_the_first_report_that_is_missing() {
        let mut serials = Serials::default();
        let after = [2, 1, 3, 5, 7].map(|serial| {
            serials.add(serial);
            serials.complete
        });
        assert_eq!(after, [0, 2, 3, 3, 3]);
        serials.add_up_to(6);
        assert_eq!((serials.complete, serials.later.len()), (7, 0));
        serials.add(4);
        assert_eq!((serials.complete, serials.later.len()), (7, 0));
    }
}
