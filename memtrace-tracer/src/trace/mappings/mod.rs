//! A model of a process's address space, from which each system call's effect on anonymous memory
//! follows.

mod audit;

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Instant;

use memtrace_common::address::Address;
use memtrace_common::arch::syscall;
use memtrace_common::event::Mapping as Call;
use memtrace_common::ledger::StackHash;
use memtrace_profile::record::{Account, VARIANCE_UNIT, Weight};
use memtrace_profile::time::Tick;

use self::audit::Audit;
use crate::model::{Mapping, RangeMap, RawChange, TracedMapping};
use crate::target::page_bytes;

/// Who made some memory accessible, and when.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Owner {
    stack: StackHash,
    /// The stack that had done so first. Memory that an allocator mapped stays its own, whoever
    /// protects it.
    origin: StackHash,
    born: Tick,
    /// The call was drawn as one in so many, and so each of its bytes counts as this many.
    stride: u64,
    /// The variance that each byte so counted adds to an estimate, in units of [`VARIANCE_UNIT`].
    doubt: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Region {
    File,
    /// The memory is a runtime's collected heap, or a gate's. It counts no more than a file does.
    Exempt,
    /// The memory is anonymous, and not accessible.
    Reserved {
        origin: Option<StackHash>,
    },
    /// The memory is anonymous and accessible. It has no owner if it is older than the trace.
    Anonymous(Option<Owner>),
}

/// Calls are reported as they return, so one thread's `munmap` may be reported after another's
/// `mmap` of the addresses that it freed. The first is then applied early, and noted here.
#[derive(Clone, Copy, Debug)]
struct EarlyUnmap {
    region: Region,
    noticed_by: u64,
    at: Tick,
    /// How many threads have yet to report an unmap here. The other fields are of the latest.
    owed: u32,
}

pub(super) struct AddressSpace {
    regions: RangeMap<Region>,
    early: RangeMap<EarlyUnmap>,
    /// `/proc` showed these ranges at `read_at`, when some earlier calls had not been applied yet.
    /// An `mmap` here may be one of those, and so proves no unmap.
    ahead: RangeMap<()>,
    read_at: Instant,
    audit: Audit,
    program_break: Address,
    /// The stacks through which an allocator maps memory.
    allocators: BTreeSet<StackHash>,
    tick: Tick,
    /// The bytes gained, and as negative numbers those lost, since they were last taken.
    changes: Vec<(Owner, i64)>,
}

fn pages(start: u64, length: u64) -> Range<Address> {
    let end = start.saturating_add(length).checked_next_multiple_of(page_bytes());
    Address(start)..Address(end.unwrap_or(start))
}

fn region_of(mapping: &Mapping) -> Region {
    let is_anonymous = mapping.inode == 0 || mapping.path.as_os_str() == "/dev/zero";
    match (is_anonymous, mapping.is_accessible) {
        (false, _) => Region::File,
        (true, false) => Region::Reserved { origin: None },
        (true, true) => Region::Anonymous(None),
    }
}

impl AddressSpace {
    /// Begins with the `mappings` that `/proc` has just shown.
    pub(super) fn new(mappings: &[Mapping], heap_start: Address, tick: Tick) -> Self {
        let heap = mappings.iter().rfind(|mapping| mapping.path.as_os_str() == "[heap]");
        let mut space = Self {
            regions: RangeMap::default(),
            early: RangeMap::default(),
            ahead: RangeMap::default(),
            read_at: Instant::now(),
            audit: Audit::new(Instant::now()),
            program_break: heap.map_or(pages(0, heap_start.0).end, |heap| heap.range.end),
            allocators: BTreeSet::new(),
            tick,
            changes: Vec::new(),
        };
        for mapping in mappings {
            space.regions.insert(mapping.range.clone(), region_of(mapping));
            space.ahead.insert(mapping.range.clone(), ());
        }
        space
    }

    /// The anonymous memory whose mapping has been seen.
    pub(super) fn traced(&self) -> Vec<TracedMapping> {
        let traced = self.regions.iter().filter_map(|(range, region)| match region {
            Region::Anonymous(Some(owner)) => Some(TracedMapping {
                range,
                is_allocators: self.allocators.contains(&owner.origin),
            }),
            Region::Anonymous(None) | Region::File | Region::Exempt | Region::Reserved { .. } => {
                None
            }
        });
        traced.collect()
    }

    /// Drops what the process no longer has, by the `mappings` that `/proc` has just shown. Without
    /// this, a region whose unmap was lost would pass for a leak, and would swallow later unmaps.
    pub(super) fn reconcile(&mut self, mappings: &[Mapping]) {
        (self.early, self.ahead, self.read_at) =
            (RangeMap::default(), RangeMap::default(), Instant::now());
        let mut position = Address(0);
        for mapping in mappings {
            self.vacate(position..mapping.range.start);
            position = mapping.range.end;
            self.ahead.insert(mapping.range.clone(), ());
            match region_of(mapping) {
                Region::File => self.map(mapping.range.clone(), Region::File, None),
                Region::Reserved { .. } => self.protect(mapping.range.clone(), None),
                // Whose the memory is, only the calls can say.
                Region::Anonymous(_) | Region::Exempt => {}
            }
        }
        self.vacate(position..Address::EVERYWHERE.end);
        self.audit.on_reconciled(self.read_at);
    }

    /// Whether it is time for [`Self::audit`], at a turn that began at this instant.
    pub(super) fn wants_audit(
        &mut self,
        may_have_skipped: bool,
        resident: u64,
        began: Instant,
    ) -> bool {
        self.audit.is_due(may_have_skipped, resident, began)
    }

    /// Looks for the traces of missed calls in the `mappings` that `/proc` has just shown.
    pub(super) fn audit(&mut self, mappings: &[Mapping]) {
        self.audit.compare(&self.regions, mappings, Instant::now());
    }

    /// Corrects the model where an audit has proved it wrong, and returns in how many places. Every
    /// call that returned before `reported` has been applied, or with `None`, every call that ever will be.
    pub(super) fn correct(&mut self, reported: Option<Instant>) -> u64 {
        let losses = self.audit.take_losses(reported);
        for (range, found) in &losses {
            match *found {
                Some(Region::Reserved { .. }) => self.protect(range.clone(), None),
                Some(region) => self.map(range.clone(), region, None),
                None => self.vacate(range.clone()),
            }
        }
        losses.len() as u64
    }

    pub(super) fn add_allocator_stacks(&mut self, stacks: Vec<StackHash>) {
        self.allocators.extend(stacks);
    }

    /// An allocator's memory is never reported, so one owner serves for all of it. A heap that grows
    /// page by page then stays one region.
    fn owned(&self, call: &Call, origin: StackHash) -> Region {
        let [_, length, new_length, ..] = call.arguments;
        let (stride, length) = match call.number {
            // The break is known to have moved by the calls that were not drawn too.
            syscall::BRK => (1, 0),
            syscall::MREMAP => (call.stride, new_length),
            _ => (call.stride, length),
        };
        Region::Anonymous(match self.allocators.first() {
            _ if stride == 0 => None,
            Some(&any) if self.allocators.contains(&origin) => {
                Some(Owner { stack: any, origin: any, born: Tick(0), stride: 1, doubt: 0 })
            }
            _ => {
                let doubt = (stride - 1).saturating_mul(length) / VARIANCE_UNIT;
                Some(Owner { stack: call.stack, origin, born: self.tick, stride, doubt })
            }
        })
    }

    /// Applies a call, and returns the addresses whose old contents are gone. What an `mmap` maps does
    /// not count if it `is_exempt`.
    pub(super) fn apply(&mut self, call: &Call, is_exempt: bool) -> Vec<Range<Address>> {
        let [address, length, third, flags, _] = call.arguments;
        let owned = self.owned(call, call.stack);
        let has = |flag: i32| flags & flag as u64 != 0;
        let is_accessible =
            third & (libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC) as u64 != 0;
        match call.number {
            syscall::MMAP => {
                let region = match (has(libc::MAP_ANONYMOUS), is_accessible) {
                    (false, _) => Region::File,
                    (true, _) if is_exempt => Region::Exempt,
                    (true, false) => Region::Reserved { origin: None },
                    (true, true) => owned,
                };
                let range = pages(call.result, length);
                self.map(range.clone(), region, (!has(libc::MAP_FIXED)).then_some(call.thread));
                return vec![range];
            }
            syscall::MUNMAP => return self.unmap(pages(address, length), call.thread),
            syscall::MREMAP => {
                let early = self
                    .early
                    .get(Address(address))
                    .filter(|early| early.noticed_by != call.thread);
                let region =
                    match early.map(|early| &early.region).or(self.regions.get(Address(address))) {
                        Some(Region::Anonymous(_)) => owned,
                        other => other.copied().unwrap_or(Region::File),
                    };
                if !has(libc::MREMAP_DONTUNMAP) {
                    self.unmap(pages(address, length), call.thread);
                }
                self.map(
                    pages(call.result, third),
                    region,
                    (!has(libc::MREMAP_FIXED)).then_some(call.thread),
                );
            }
            syscall::BRK => {
                let new = pages(0, call.result).end;
                let old = std::mem::replace(&mut self.program_break, new);
                self.unmap(new..old, call.thread);
                self.map(old..new, owned, None);
            }
            _ => self.protect(pages(address, length), is_accessible.then_some(call)),
        }
        Vec::new()
    }

    /// Whether a call has taken effect, or would change nothing anyway. If the kernel could not tell, this
    /// asks `/proc` for the `mappings` whenever the call would open a reservation.
    pub(super) fn confirms(&self, call: &Call, mappings: impl FnOnce() -> Vec<Mapping>) -> bool {
        let start = Address(call.arguments[0]);
        let is_open = |mapping: &Mapping| mapping.range.contains(&start) && mapping.is_accessible;
        call.result != Call::UNCONFIRMED
            || !matches!(self.regions.get(start), Some(Region::Reserved { .. }))
            || mappings().iter().any(is_open)
    }

    pub(super) fn is_file(&self, address: Address) -> bool {
        matches!(self.regions.get(address), Some(Region::File))
    }

    /// Moves on to the tick `next`, once every call from before `turn_began` has been applied.
    pub(super) fn on_turn(&mut self, next: Tick, turn_began: Instant) {
        // An unmap that has not been reported by now never will be.
        self.early.retain(|early| self.tick <= early.at + 1);
        if self.read_at < turn_began {
            self.ahead = RangeMap::default();
        }
        self.tick = next;
    }

    pub(super) fn take_changes(&mut self) -> impl Iterator<Item = RawChange> {
        let tick = self.tick;
        std::mem::take(&mut self.changes).into_iter().map(
            move |(Owner { stack, origin, born, stride, doubt }, bytes)| {
                let weight = |bytes: i64| {
                    let bytes = (bytes.max(0) as u64).wrapping_mul(stride);
                    Weight { bytes, objects: 0, variance: bytes.wrapping_mul(doubt) }
                };
                let (allocated, freed) = (weight(bytes), weight(-bytes));
                RawChange {
                    account: Account::Mapped,
                    stack,
                    origin,
                    born: born.min(tick),
                    allocated,
                    freed,
                }
            },
        )
    }

    /// `chosen_for` gives the calling thread if the kernel chose the place, which was vacant then.
    fn map(&mut self, range: Range<Address>, region: Region, chosen_for: Option<u64>) {
        self.audit.touch(range.clone());
        let may_be_replay = chosen_for.is_some() && !self.ahead.take(range.clone()).is_empty();
        for (piece, old) in self.regions.insert(range.clone(), region) {
            self.count(&piece, old, -1);
            if let Some(noticed_by) = chosen_for.filter(|_| !may_be_replay) {
                let early = EarlyUnmap { region: old, noticed_by, at: self.tick, owed: 1 };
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

    fn unmap(&mut self, range: Range<Address>, thread: u64) -> Vec<Range<Address>> {
        self.audit.touch(range.clone());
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
        due.iter().for_each(|range| self.vacate(range.clone()));
        due
    }

    fn vacate(&mut self, range: Range<Address>) {
        for (piece, old) in self.regions.take(range) {
            self.count(&piece, old, -1);
        }
    }

    /// Makes a range accessible for the call `opened_by`, or with `None` makes it inaccessible.
    fn protect(&mut self, range: Range<Address>, opened_by: Option<&Call>) {
        self.audit.touch(range.clone());
        for (piece, old) in self.regions.take(range) {
            let new = match (old, opened_by) {
                (Region::Reserved { origin }, Some(call)) => {
                    self.owned(call, origin.unwrap_or(call.stack))
                }
                (Region::Anonymous(owner), None) => {
                    Region::Reserved { origin: owner.map(|owner| owner.origin) }
                }
                (unchanged, _) => {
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

    fn count(&mut self, range: &Range<Address>, region: Region, sign: i64) {
        if let (Region::Anonymous(Some(owner)), false) = (region, range.is_empty()) {
            self.changes.push((owner, sign * (range.end - range.start) as i64));
        }
    }
}

#[cfg(test)]
mod tests;
