//! gperftools' tcmalloc. Its radix tree leads to a `Span` for each run of pages. Blocks in the threads'
//! caches and in the transfer cache count as in use.

use std::ops::Range;

use super::radix::{Shape, Tree};
use super::{Census, Heap, Search};
use crate::survey::pages::{MAX_ADDRESS, Pages};
use crate::target::page_bytes;

const PAGE_BYTES: u64 = 8192;
const MAX_CLASSES: u64 = 128;
/// The values of a span's `location`.
const IN_USE: u64 = 0;
const FREE: u64 = 1;
const RETURNED: u64 = 2;
/// It takes the memory for its tables in pieces of this size.
const TABLES_BYTES: u64 = 8 << 20;

pub(super) fn read(search: &mut Search<'_, '_>, data: Range<u64>) {
    let pages = search.pages;
    let start_of = |pages: &Pages, span: u64| pages.word(span).saturating_mul(PAGE_BYTES);
    let shape =
        Shape { leaf_entries: 1 << 18, page_bytes: PAGE_BYTES, start_of, is_telling: |_| true };
    let Some(tree) = Tree::find(shape, pages, search.claims, data.clone()) else { return };
    let (classes, mut census) = (classes(pages, data), Census::default());
    let (owner, tables_owner) = search.next_owners();
    let (mut run, mut tables) = (0..0, Vec::from_iter(tree.leaves(pages).map(|(leaf, _)| leaf)));
    let mut is_stuck = false;
    for (start, span) in tree.records(pages) {
        let [_, length, _, _, _, bits] = pages.words(span);
        let size = length.saturating_mul(PAGE_BYTES);
        if start < run.end || size >= MAX_ADDRESS {
            continue;
        }
        if start > run.end {
            search.claims.claim(std::mem::replace(&mut run, start..start), &owner);
        }
        run.end = start + size;
        if !tables.iter().rev().take(8).any(|&table| table.abs_diff(span) < TABLES_BYTES / 2) {
            tables.push(span);
        }
        let resident = pages.map().resident_bytes(start..run.end);
        count(size, resident, bits, classes.as_deref().unwrap_or_default(), &mut census);
        is_stuck |= location(bits) == FREE && !holds_kernel_page(start..run.end);
    }
    if is_stuck {
        census.retract_returnable();
    }
    search.claims.claim(run, &owner);
    // It takes all of its memory by `sbrk` if it can, and then the tables lie between the spans.
    let program_break = search.claims.program_break();
    if tables.iter().any(|table| program_break.contains(table)) {
        search.claims.claim(program_break, &tables_owner);
    }
    for table in tables {
        if let Some(range) = search.claims.unclaimed_from(table) {
            search.claims.claim(range.start..range.end.min(table + TABLES_BYTES), &tables_owner);
        }
    }
    let census = classes.map(|_| census).ok_or("its table of sizes cannot be found");
    search.add(Heap { allocator: "tcmalloc", arenas: None, census: Some(census) });
}

/// `bits` is the word of a span that has its number of blocks in use, its class and its location.
fn location(bits: u64) -> u64 {
    bits >> 24 & 3
}

/// `ReleaseAtLeastNPages` gives up at the first free span that holds no whole page of the kernel's, and begins
/// there the next time. From 2.11 on, gperftools makes no such spans.
fn holds_kernel_page(span: Range<u64>) -> bool {
    span.start
        .checked_next_multiple_of(page_bytes())
        .is_some_and(|first| span.end.saturating_sub(first) >= page_bytes())
}

fn count(size: u64, resident: u64, bits: u64, classes: &[u64], census: &mut Census) {
    let (used, index) = (bits & 0xffff, bits >> 16 & 0xff);
    match (location(bits), classes.get(index as usize)) {
        (IN_USE, Some(0)) => census.add_in_use(0, size, 1),
        (IN_USE, Some(&class)) if used * class <= size => {
            census.add_slab(0, size, class, used, resident);
        }
        (FREE, _) => census.add_free_pages(0, size, resident),
        (RETURNED, _) => census.add_free(0, size, 0, resident),
        _ => census.add_unknown(resident),
    }
}

/// The sizes of the classes are worked out at start-up, into an array of 32-bit numbers that begins 0, 8, 16, 32.
fn classes(pages: &Pages, data: Range<u64>) -> Option<Vec<u64>> {
    let number = |address: u64| pages.word(address & !7) >> (address % 8 * 8) & 0xffff_ffff;
    let eights = pages.each_word(data).flat_map(|(place, word)| {
        [(place, word & 0xffff_ffff), (place + 4, word >> 32)].into_iter().filter(|it| it.1 == 8)
    });
    let mut tables = eights.map(|(eight, _)| eight.wrapping_sub(4));
    let table = tables.find(|&table| {
        (0..4).map(|index| number(table.wrapping_add(4 * index))).eq([0, 8, 16, 32])
    })?;
    let mut sizes: Vec<u64> = (0..MAX_CLASSES).map(|index| number(table + 4 * index)).collect();
    sizes.truncate(
        1 + sizes.array_windows().take_while(|[smaller, larger]| smaller < larger).count(),
    );
    Some(sizes)
}
