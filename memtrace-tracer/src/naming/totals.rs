//! Adds up one trace's changes into the levels of its timeline.

use memtrace_profile::record::{Account, Change};
use memtrace_profile::trace::Point;

#[derive(Default)]
pub(super) struct Totals {
    heap_bytes: u64,
    heap_objects: u64,
    mapped_bytes: u64,
}

impl Totals {
    /// Takes in a tick's changes, and completes its point with what follows from them.
    pub(super) fn add(&mut self, changes: &[(Account, Change)], point: &mut Point) {
        let adjust = |total: &mut u64, more: u64, less: u64| {
            *total = total.wrapping_add(more).wrapping_sub(less)
        };
        for &(account, Change { allocated, freed, .. }) in changes {
            match account {
                Account::Heap => {
                    adjust(&mut self.heap_bytes, allocated.bytes, freed.bytes);
                    adjust(&mut self.heap_objects, allocated.objects, freed.objects);
                    adjust(&mut point.flows.allocated_bytes, allocated.bytes, 0);
                }
                Account::Mapped => adjust(&mut self.mapped_bytes, allocated.bytes, freed.bytes),
                Account::Cpu => {}
            }
        }
        point.levels.heap_bytes = self.heap_bytes;
        point.levels.heap_objects = self.heap_objects;
        point.levels.mapped_bytes = self.mapped_bytes;
    }
}
