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
    /// Takes in a tick's changes, and completes its point with what follows from them. `rise` is how far
    /// the heap's bytes and its blocks rose in the tick, at their highest.
    pub(super) fn add(&mut self, changes: &[(Account, Change)], rise: [u64; 2], point: &mut Point) {
        let Point { levels, flows, .. } = point;
        let adjust = |total: &mut u64, more: u64, less: u64| {
            *total = total.wrapping_add(more).wrapping_sub(less)
        };
        flows.peak_heap_bytes = self.heap_bytes.wrapping_add(rise[0]);
        flows.peak_heap_objects = self.heap_objects.wrapping_add(rise[1]);
        flows.peak_mapped_bytes = self.mapped_bytes;
        for &(account, Change { allocated, freed, .. }) in changes {
            match account {
                Account::Heap => {
                    adjust(&mut self.heap_bytes, allocated.bytes, freed.bytes);
                    adjust(&mut self.heap_objects, allocated.objects, freed.objects);
                    adjust(&mut flows.allocated_bytes, allocated.bytes, 0);
                }
                Account::Mapped => {
                    adjust(&mut self.mapped_bytes, allocated.bytes, freed.bytes);
                    flows.peak_mapped_bytes = flows.peak_mapped_bytes.max(self.mapped_bytes);
                }
                Account::Cpu => {}
            }
        }
        levels.heap_bytes = self.heap_bytes;
        levels.heap_objects = self.heap_objects;
        levels.mapped_bytes = self.mapped_bytes;
        flows.peak_heap_bytes = flows.peak_heap_bytes.max(self.heap_bytes);
        flows.peak_heap_objects = flows.peak_heap_objects.max(self.heap_objects);
    }
}
