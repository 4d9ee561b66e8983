//! The model of an address space, against sequences of calls whose outcome is known.

use std::collections::BTreeMap;

use bytemuck::Zeroable;
use memtrace_common::address::FileOffset;
use proptest::prelude::*;
use syscall::{BRK, MMAP, MPROTECT, MREMAP, MUNMAP};

use super::*;

const ANONYMOUS: u64 = 0x22;
const FIXED: u64 = 0x32;

/// A thread, a number, arguments and a result, with addresses and lengths in pages.
type Step = (u64, u64, [u64; 4], u64);

fn space_with(anonymous: &[Range<u64>]) -> AddressSpace {
    AddressSpace::new(&shown(anonymous), Address(100 * page_bytes()), Tick(1))
}

/// These ranges of pages, as `/proc` would show them.
fn shown(anonymous: &[Range<u64>]) -> Vec<Mapping> {
    let mapping = |range: &Range<u64>| Mapping {
        range: Address(range.start * page_bytes())..Address(range.end * page_bytes()),
        is_accessible: true,
        is_executable: false,
        is_writable: true,
        offset: FileOffset(0),
        inode: 0,
        path: "".into(),
    };
    anonymous.iter().map(mapping).collect()
}

/// Each call's stack is its index.
fn apply(space: &mut AddressSpace, calls: &[Step]) {
    let page = page_bytes();
    for (index, &(thread, number, [address, length, third, flags], result)) in
        calls.iter().enumerate()
    {
        let third = if number == MREMAP { third * page } else { third };
        let arguments = [address * page, length * page, third, flags, 0];
        let (stack, result) = (StackHash(index as u64), result * page);
        space.apply(
            &Call { stack, thread, number, arguments, result, stride: 1, ..Call::zeroed() },
            false,
        );
    }
}

/// The pages that each stack still owns.
fn held(space: AddressSpace) -> Vec<(u64, i64)> {
    let mut sums = BTreeMap::new();
    for (owner, bytes) in space.changes {
        *sums.entry(owner.stack.0).or_default() += bytes / page_bytes() as i64;
    }
    sums.into_iter().filter(|&(_, pages)| pages != 0).collect()
}

fn owners(calls: &[Step]) -> Vec<(u64, i64)> {
    let mut space = space_with(&[]);
    apply(&mut space, calls);
    held(space)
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
    let mut space = space_with(&[]);
    space.add_allocator_stacks((0..3).map(StackHash).collect());
    apply(&mut space, &[(1, MMAP, [0, 99, 0, ANONYMOUS], 0)]);
    for round in 0..33 {
        apply(&mut space, &[0, 1, 2].map(|page| (1, MPROTECT, [3 * round + page, 1, 3, 0], 0)));
        space.on_turn(Tick(2 + round as u32), Instant::now());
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

/// One thread maps three pages, and another unmaps them.
const HANDED_OVER: [Step; 2] = [(1, MMAP, [0, 3, 3, ANONYMOUS], 10), (2, MUNMAP, [10, 3, 0, 0], 0)];

#[test]
fn an_mmap_that_proc_had_shown_already_swallows_no_unmap() {
    let mut space = space_with(&[10..13, 20..21]);
    apply(&mut space, &HANDED_OVER.repeat(3));
    assert_eq!(held(space), []);
}

#[test]
fn the_phantom_of_a_lost_unmap_goes_whether_or_not_its_address_is_in_use_again() {
    for now in [&[20..21, 30..31][..], &[10..13, 20..21]] {
        let mut space = space_with(&[]);
        apply(&mut space, &[&HANDED_OVER[..1], &HANDED_OVER].concat());
        space.reconcile(&shown(now));
        apply(&mut space, &HANDED_OVER.repeat(3));
        assert_eq!(held(space), []);
    }
}

proptest! {
    /// Each step maps, unmaps, opens or closes a range. A page is `None`, or has an owner if it is open.
    #[test]
    fn one_threads_calls_give_each_page_to_the_call_that_opened_it(
        steps in prop::collection::vec((0..5, 0..30_u64, 1..10_u64), 0..40),
    ) {
        let (mut calls, mut pages) = (Vec::new(), [None::<Option<u64>>; 40]);
        for (index, (kind, start, length)) in (0..).zip(steps) {
            let (number, protection) = [(MMAP, 3), (MMAP, 0), (MUNMAP, 0), (MPROTECT, 3), (MPROTECT, 0)][kind as usize];
            calls.push((1, number, [start, length, protection, FIXED], start));
            let opened = (protection != 0).then_some(index);
            for page in &mut pages[start as usize..(start + length) as usize] {
                *page = match number {
                    MMAP => Some(opened),
                    MUNMAP => None,
                    _ => page.map(|owner| opened.and(owner.or(opened))),
                };
            }
        }
        let mut expected = BTreeMap::new();
        pages.into_iter().flatten().flatten().for_each(|owner| *expected.entry(owner).or_insert(0) += 1);
        prop_assert_eq!(owners(&calls), Vec::from_iter(expected));
    }
}

#[test]
fn an_audit_corrects_only_the_differences_that_no_late_report_accounts_for() {
    let later = || Instant::now() + std::time::Duration::from_secs(60);
    let mut space = space_with(&[]);
    apply(&mut space, &[(1, MMAP, [0, 2, 3, ANONYMOUS], 10), (1, MMAP, [0, 4, 3, ANONYMOUS], 20)]);
    // Both have been unmapped, and two more mapped. The kernel has skipped one call of each kind.
    assert!(space.wants_audit(true, 0, Instant::now()));
    space.audit(&shown(&[30..31, 40..48]));
    assert_eq!(space.correct(Some(Instant::now())), 0);
    let late = [
        (1, MUNMAP, [10, 2, 0, 0], 0),
        (1, MUNMAP, [0; 4], 0),
        (1, MMAP, [0, 8, 3, ANONYMOUS], 40),
    ];
    apply(&mut space, &late);
    assert_eq!(space.correct(Some(later())), 2);

    assert!(space.wants_audit(true, 0, later()));
    space.audit(&shown(&[30..31, 40..48]));
    assert_eq!(space.correct(None), 0);
    assert_eq!(held(space), [(2, 8)]);
}
