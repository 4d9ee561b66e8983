//! A model of a process's address space, from which each system call's effect on anonymous memory
//! follows.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use memtrace_common::event::{Mapping as Call, syscall};
use memtrace_common::ledger::StackHash;
use memtrace_common::period::Tick;

use crate::process::Mapping;
use crate::range_map::RangeMap;

const PAGE_BYTES: u64 = 4096;

/// Who made some memory accessible, and when.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Owner {
    pub(super) stack: StackHash,
    /// Who had done so first. Memory that an allocator mapped stays its own, whoever protects it.
    pub(super) origin: StackHash,
    pub(super) born: Tick,
}

/// The stacks through which an allocator maps memory. The thread that names stacks finds them out.
#[derive(Clone, Default)]
pub(crate) struct AllocatorStacks(Arc<Mutex<BTreeSet<StackHash>>>);

impl AllocatorStacks {
    pub(crate) fn add(&self, stack: StackHash) {
        self.lock().insert(stack);
    }

    /// An allocator's memory is never reported, so one owner serves for all of it. A heap that grows
    /// page by page then stays one region.
    fn owner(&self, stack: StackHash, origin: StackHash, born: Tick) -> Owner {
        let stacks = self.lock();
        match stacks.first() {
            Some(&any) if stacks.contains(&origin) => Owner { stack: any, origin: any, born: 0 },
            _ => Owner { stack, origin, born },
        }
    }

    fn lock(&self) -> MutexGuard<'_, BTreeSet<StackHash>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Region {
    File,
    /// Anonymous and inaccessible.
    Reserved {
        origin: Option<StackHash>,
    },
    /// Anonymous and accessible; with no owner if it is older than the trace.
    Anonymous(Option<Owner>),
}

/// Calls are reported as they return, so one thread's `munmap` may be reported after another's
/// `mmap` of the addresses that it freed. The first is then applied early, and noted here.
#[derive(Clone, Copy, Debug)]
struct EarlyUnmap {
    region: Region,
    noticed_by: u64,
    at: Tick,
    /// How many threads have yet to report one here. The other fields are of the latest.
    owed: u32,
}

#[derive(Default)]
pub(super) struct AddressSpace {
    regions: RangeMap<Region>,
    early: RangeMap<EarlyUnmap>,
    program_break: u64,
    pub(super) allocators: AllocatorStacks,
    /// Bytes gained (positive) and lost since this was last emptied.
    pub(super) changes: Vec<(Owner, i64)>,
}

fn pages(start: u64, length: u64) -> Range<u64> {
    start..start.saturating_add(length).checked_next_multiple_of(PAGE_BYTES).unwrap_or(start)
}

impl AddressSpace {
    pub(super) fn new(mappings: &[Mapping], heap_start: u64) -> Self {
        let mut space = Self { program_break: pages(0, heap_start).end, ..Self::default() };
        for mapping in mappings {
            let is_anonymous = mapping.inode == 0 || mapping.path.as_os_str() == "/dev/zero";
            let region = match (is_anonymous, mapping.is_accessible) {
                (false, _) => Region::File,
                (true, false) => Region::Reserved { origin: None },
                (true, true) => Region::Anonymous(None),
            };
            space.regions.insert(mapping.range.clone(), region);
            if mapping.path.as_os_str() == "[heap]" {
                space.program_break = mapping.range.end;
            }
        }
        space
    }

    /// Returns the addresses whose old contents are gone.
    pub(super) fn apply(&mut self, call: &Call, now: Tick) -> Vec<Range<u64>> {
        let [address, length, third, flags, _] = call.arguments;
        let owned = Region::Anonymous(Some(self.allocators.owner(call.stack, call.stack, now)));
        let has = |flag: i32| flags & flag as u64 != 0;
        let is_accessible =
            third & (libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC) as u64 != 0;
        match call.number {
            syscall::MMAP => {
                let region = match (has(libc::MAP_ANONYMOUS), is_accessible) {
                    (false, _) => Region::File,
                    (true, false) => Region::Reserved { origin: None },
                    (true, true) => owned,
                };
                let range = pages(call.result, length);
                self.map(
                    range.clone(),
                    region,
                    (!has(libc::MAP_FIXED)).then_some((call.thread, now)),
                );
                return vec![range];
            }
            syscall::MUNMAP => return self.unmap(pages(address, length), call.thread),
            syscall::MREMAP => {
                let early = self.early.get(address).filter(|early| early.noticed_by != call.thread);
                let region = match early.map(|early| &early.region).or(self.regions.get(address)) {
                    Some(Region::Anonymous(_)) => owned,
                    other => other.copied().unwrap_or(Region::File),
                };
                if !has(libc::MREMAP_DONTUNMAP) {
                    self.unmap(pages(address, length), call.thread);
                }
                self.map(
                    pages(call.result, third),
                    region,
                    (!has(libc::MREMAP_FIXED)).then_some((call.thread, now)),
                );
            }
            syscall::BRK => {
                let new = pages(0, call.result).end;
                let old = std::mem::replace(&mut self.program_break, new);
                self.unmap(new..old, call.thread);
                self.map(old..new, owned, None);
            }
            _ => self.protect(pages(address, length), is_accessible, call.stack, now),
        }
        Vec::new()
    }

    pub(super) fn is_file(&self, address: u64) -> bool {
        matches!(self.regions.get(address), Some(Region::File))
    }

    /// An unmapping that has not been reported by now never will be.
    pub(super) fn expire(&mut self, now: Tick) {
        self.early.retain(|early| now <= early.at + 1);
    }

    /// `was_vacant` gives the thread and the time if the kernel chose the place.
    fn map(&mut self, range: Range<u64>, region: Region, was_vacant: Option<(u64, Tick)>) {
        for (piece, old) in self.regions.insert(range.clone(), region) {
            self.count(&piece, old, -1);
            if let Some((noticed_by, at)) = was_vacant {
                let early = EarlyUnmap { region: old, noticed_by, at, owed: 1 };
                for (overlap, earlier) in self.early.insert(piece, early) {
                    self.early.insert(overlap, EarlyUnmap { owed: earlier.owed + 1, ..early });
                }
            }
        }
        self.count(&range, region, 1);
        // A heap grows by many small calls.
        self.regions.join_at(range.start);
        self.regions.join_at(range.end);
    }

    fn unmap(&mut self, range: Range<u64>, thread: u64) -> Vec<Range<u64>> {
        let (mut due, mut position) = (Vec::new(), range.start);
        for (piece, early) in self.early.take(range.clone()) {
            if early.noticed_by == thread {
                self.early.insert(piece, early);
            } else {
                due.push(position..piece.start);
                position = piece.end;
                if early.owed > 1 {
                    self.early.insert(piece, EarlyUnmap { owed: early.owed - 1, ..early });
                }
            }
        }
        due.push(position..range.end);
        for range in &due {
            for (piece, old) in self.regions.take(range.clone()) {
                self.count(&piece, old, -1);
            }
        }
        due
    }

    fn protect(&mut self, range: Range<u64>, is_accessible: bool, stack: StackHash, born: Tick) {
        for (piece, old) in self.regions.take(range) {
            let new = match old {
                Region::Reserved { origin } if is_accessible => {
                    let origin = origin.unwrap_or(stack);
                    Region::Anonymous(Some(self.allocators.owner(stack, origin, born)))
                }
                Region::Anonymous(owner) if !is_accessible => {
                    Region::Reserved { origin: owner.map(|owner| owner.origin) }
                }
                unchanged => {
                    self.regions.insert(piece.clone(), unchanged);
                    self.regions.join_at(piece.start);
                    self.regions.join_at(piece.end);
                    continue;
                }
            };
            self.count(&piece, old, -1);
            self.map(piece, new, None);
        }
    }

    fn count(&mut self, range: &Range<u64>, region: Region, sign: i64) {
        if let (Region::Anonymous(Some(owner)), false) = (region, range.is_empty()) {
            self.changes.push((owner, sign * (range.end - range.start) as i64));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use bytemuck::Zeroable;
    use syscall::{BRK, MMAP, MPROTECT, MREMAP, MUNMAP};

    use super::*;

    const ANONYMOUS: u64 = 0x22;
    const FIXED: u64 = 0x32;

    /// Each call is a thread, a number, arguments and a result, with addresses and lengths in pages.
    /// Returns the pages that each call, counted from 0, still owns.
    fn owners(calls: &[(u64, u64, [u64; 4], u64)]) -> Vec<(u64, i64)> {
        let mut space = AddressSpace::new(&[], 100 * PAGE_BYTES);
        for (index, &(thread, number, [address, length, third, flags], result)) in
            calls.iter().enumerate()
        {
            let third = if number == MREMAP { third * PAGE_BYTES } else { third };
            let arguments = [address * PAGE_BYTES, length * PAGE_BYTES, third, flags, 0];
            let (stack, result) = (StackHash(index as u64), result * PAGE_BYTES);
            space.apply(&Call { stack, thread, number, arguments, result, ..Call::zeroed() }, 1);
        }
        let mut sums = BTreeMap::new();
        for (owner, bytes) in space.changes {
            *sums.entry(owner.stack.0).or_default() += bytes / PAGE_BYTES as i64;
        }
        sums.into_iter().filter(|&(_, pages)| pages != 0).collect()
    }

    #[test]
    fn a_partial_unmap_and_an_overlapping_map_take_only_their_pages() {
        let calls = [
            (1, MMAP, [0, 10, 3, ANONYMOUS], 10),
            (1, MUNMAP, [12, 2, 0, 0], 0),
            (1, MMAP, [13, 3, 3, FIXED], 13),
        ];
        assert_eq!(owners(&calls), [(0, 6), (2, 3)]);
    }

    #[test]
    fn a_reservation_counts_where_it_is_made_accessible() {
        let calls = [
            (1, MMAP, [0, 10, 0, ANONYMOUS], 10),
            (1, MPROTECT, [10, 4, 3, 0], 0),
            (1, MPROTECT, [12, 4, 1, 0], 0),
            (1, MPROTECT, [10, 1, 0, 0], 0),
        ];
        assert_eq!(owners(&calls), [(1, 3), (2, 2)]);
    }

    #[test]
    fn an_allocators_heap_stays_one_region_however_it_grows() {
        let mut space = AddressSpace::default();
        (0..3).for_each(|stack| space.allocators.add(StackHash(stack)));
        space.regions.insert(0..100 * PAGE_BYTES, Region::Reserved { origin: None });
        for page in 0..100 {
            let (stack, arguments) =
                (StackHash(page % 3), [page * PAGE_BYTES, PAGE_BYTES, 3, 0, 0]);
            space.apply(
                &Call { stack, number: MPROTECT, arguments, ..Call::zeroed() },
                page as Tick,
            );
        }
        assert_eq!(space.regions.len(), 1);
    }

    #[test]
    fn mremap_gives_all_to_its_caller_and_brk_moves_both_ways() {
        let calls = [
            (1, MMAP, [0, 2, 3, ANONYMOUS], 10),
            (1, MREMAP, [10, 2, 5, 1], 30),
            (1, BRK, [0; 4], 108),
            (1, BRK, [0; 4], 103),
        ];
        assert_eq!(owners(&calls), [(1, 5), (2, 3)]);
    }

    #[test]
    fn an_unmap_that_is_reported_late_spares_the_next_owner() {
        let calls = [
            (1, MMAP, [0, 4, 3, ANONYMOUS], 10),
            (2, MMAP, [0, 2, 3, ANONYMOUS], 11),
            (1, MUNMAP, [10, 4, 0, 0], 0),
        ];
        assert_eq!(owners(&calls), [(1, 2)]);
    }

    #[test]
    fn and_so_do_several_at_one_address() {
        let map = |thread| (thread, MMAP, [0, 3, 3, ANONYMOUS], 10);
        let unmap = |thread| (thread, MUNMAP, [10, 3, 0, 0], 0);
        assert_eq!(owners(&[map(1), map(2), map(3), unmap(1), unmap(2)]), [(2, 3)]);
        assert_eq!(owners(&[map(1), map(2), map(3), unmap(3), unmap(2), unmap(1)]), []);
    }
}
