//! Divides Go's heap by the runtime's list of spans, `mheap_.allspans`, which is found by its shape.
//!
//! The heap is made of arenas. A span is a run of their pages that holds objects or stacks, and the pages
//! in no span are idle: free, and not given back to the kernel yet.

use std::collections::BTreeSet;
use std::ops::Range;

use memtrace_profile::survey::{Kind, Part};

use crate::survey::claims::{Claims, Owner};
use crate::survey::pages::{MAX_ADDRESS, Pages};
use crate::target::page_bytes;

const GO_PAGE_BYTES: u64 = 8 << 10;
const ARENA_BYTES: u64 = 64 << 20;
/// `recordspan` maps room for this many spans at first.
const LEAST_CAPACITY: u64 = 8192;
/// This is enough for a heap of 32 GiB in the smallest spans.
const MAX_SPANS: u64 = 1 << 22;
/// The runtime has more spans than this before any code of the program runs.
const SPANS_TO_CHECK: u64 = 4;
/// The offset of `startAddr` in an `mspan`. `npages` follows it.
const SPAN_START: u64 = 24;
/// The values of `mspan.state` for objects, and for what the runtime frees by itself.
const IN_USE: u64 = 1;
const MANUAL: u64 = 2;

fn part(name: &str) -> Owner {
    Owner::Within(Kind::GoHeap, "Go heap", name.to_owned())
}

/// The owner of what else the runtime has mapped.
pub(in crate::survey) fn tables() -> Owner {
    Owner::alone(Kind::Mapped, Part::GO_TABLES)
}

/// `data` are the variables of a program that Go 1.`minor_version` has built.
pub(in crate::survey) fn claim(
    pages: &Pages,
    claims: &mut Claims<'_>,
    data: &[Range<u64>],
    minor_version: u32,
) {
    let state = if minor_version <= 21 { 107 } else { 99 };
    let span = |address: u64| {
        let [start, count] =
            pages.words(address.checked_add(SPAN_START).filter(|&it| it < MAX_ADDRESS)?);
        let end = start.checked_add(count.checked_mul(GO_PAGE_BYTES)?)?;
        let is_sound =
            start.is_multiple_of(GO_PAGE_BYTES) && start < end && claims.is_anonymous(start);
        is_sound
            .then(|| (start..end, pages.word(address + state / 8 * 8) >> (state % 8 * 8) & 0xff))
    };
    let mut slices =
        data.iter().flat_map(|range| pages.each_word(range.clone())).filter_map(|(at, first)| {
            let [length, capacity] =
                first.is_multiple_of(page_bytes()).then(|| pages.words(at + 8))?;
            let is_list = (SPANS_TO_CHECK..=capacity).contains(&length)
                && (LEAST_CAPACITY..MAX_ADDRESS).contains(&capacity);
            let has_spans =
                || (0..SPANS_TO_CHECK).all(|index| span(pages.word(first + 8 * index)).is_some());
            (is_list && first < MAX_ADDRESS && has_spans())
                .then(|| first..first + 8 * length.min(MAX_SPANS))
        });
    let Some(list) = slices.next() else { return };
    let mut spans: Vec<_> =
        pages.each_word(list.clone()).filter_map(|(_, address)| span(address)).collect();
    // Claims that touch are joined, so in this order they stay few.
    spans.sort_unstable_by_key(|(range, _)| range.start);

    let (objects, stacks, idle) =
        (part(Part::GO_IN_USE), part("goroutine stacks"), part(Part::GO_IDLE));
    let mut arenas = BTreeSet::new();
    for (range, state) in spans {
        let ends = [range.start, range.end - 1].map(|address| address / ARENA_BYTES);
        arenas.insert(ends);
        match state {
            IN_USE => claims.claim(range, &objects),
            MANUAL => claims.claim(range, &stacks),
            _ => {}
        }
    }
    for [first, last] in arenas {
        claims.claim(first * ARENA_BYTES..(last + 1).saturating_mul(ARENA_BYTES), &idle);
    }
    claims.claim(list, &tables());
}
