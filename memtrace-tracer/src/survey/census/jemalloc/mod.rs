//! jemalloc 5. Its radix tree leads to a record for each extent, which is a run of pages, so the
//! blocks themselves are never read. The threads' caches count as in use, as in `stats.allocated`.

mod extent;
mod layout;
mod tcache;

use std::collections::BTreeSet;
use std::ops::Range;

use foldhash::HashSet;
use memtrace_common::arch::MAX_PAGE_BYTES;

use self::extent::{Extent, State, has_class, record_of};
use self::layout::Layout;
pub(in crate::survey) use self::tcache::ThreadCache;
use super::radix::{Shape, Tree};
use super::{Census, Heap, Search};
use crate::survey::claims::Owner;
use crate::survey::lister::{Found, Lister};
use crate::survey::pages::Pages;

pub(super) const NAME: &str = "jemalloc";
/// jemalloc is built for one size of page, and runs on kernels with smaller ones too. Debian's for arm64 has 64 KiB.
const PAGE_SIZES: [u64; 3] = [4 << 10, 16 << 10, 64 << 10];
/// jemalloc takes the memory for its tables in blocks that are aligned to a huge page.
const BASE_ALIGNMENT: u64 = 2 << 20;
/// A table lies at most this many huge pages into its block.
const MAX_BASE_STEPS: u64 = 256;

pub(super) fn read(search: &mut Search<'_, '_>, data: Range<u64>) {
    let pages = search.pages;
    let start_of = |pages: &Pages, entry: u64| pages.word(record_of(entry) + 8);
    let find = |page_bytes: u64| {
        // The bits of a page's number are split evenly between the two levels.
        let leaf_entries = 1 << ((48 - page_bytes.ilog2()) / 2);
        let shape = Shape { leaf_entries, page_bytes, start_of, is_telling: has_class };
        Some((Tree::find(shape, pages, search.claims, data.clone())?, page_bytes))
    };
    let mut sizes = PAGE_SIZES.into_iter().filter(|&size| size <= MAX_PAGE_BYTES);
    let Some((tree, page_bytes)) = sizes.find_map(find) else { return };
    let extents = || {
        tree.records(pages)
            .filter_map(|(start, entry)| Extent::read(pages, start, entry, page_bytes))
    };
    let (layout, mut census) = (Layout::choose(extents()), Census::default());
    let (owner, tables_owner) = search.next_owners();
    let mut tables: BTreeSet<u64> =
        tree.leaves(pages).map(|(leaf, _)| leaf / BASE_ALIGNMENT).collect();
    let listing = search.lister.map(|lister| (lister, tcache::blocks(search, lister)));
    let mut run = 0..0;
    for extent in extents() {
        // A record that changed while it was read may reach into the next.
        if extent.range().start < run.end {
            continue;
        }
        if extent.range().start > run.end {
            search.claims.claim(run, &owner);
            run = extent.range();
        }
        run.end = extent.range().end;
        tables.insert(extent.record() / BASE_ALIGNMENT);
        if let Some(layout) = &layout {
            count(&extent, layout, pages, &mut census);
            listing
                .iter()
                .for_each(|(lister, cached)| list(search, &extent, layout, cached, *lister));
        }
    }
    search.claims.claim(run, &owner);
    tables.into_iter().for_each(|table| claim_base(search, table * BASE_ALIGNMENT, &tables_owner));
    search.add(Heap {
        allocator: NAME,
        arenas: layout.is_some().then(|| census.arena_count()),
        census: Some(
            layout.map(|_| census).ok_or("its records have a layout that memtrace does not know"),
        ),
    });
}

fn count(extent: &Extent, layout: &Layout, pages: &Pages, census: &mut Census) {
    let (arena, size) = (extent.arena(), extent.size());
    let resident = pages.map().resident_bytes(extent.range());
    match layout.state(extent) {
        Some(State::Slab { class, free }) => {
            census.add_slab(arena, size, class, (size / class).saturating_sub(free), resident);
        }
        Some(State::Large { usable }) => {
            census.add_in_use(arena, usable, 1);
            // Its padding is active and not allocated, as the holes in a slab are.
            census.add_free(arena, usable, size - usable, 0);
        }
        Some(State::Unpurged) => census.add_free_pages(arena, size, resident),
        // Huge pages can make memory resident again that jemalloc believes it has given back.
        Some(State::Retained) => census.add_free(arena, size, 0, resident),
        None => census.add_unknown(resident),
    }
}

/// Lists an extent's blocks, but for those that are `cached`.
fn list(
    search: &Search<'_, '_>,
    extent: &Extent,
    layout: &Layout,
    cached: &HashSet<u64>,
    lister: Lister<'_>,
) {
    let pages = search.pages;
    match layout.state(extent) {
        Some(State::Unpurged | State::Retained) => {}
        // A program can have jemalloc take its memory from a file, and a damaged record can claim any size.
        Some(state) if search.claims.is_anonymous(extent.range().end - 1) => {
            let in_use =
                extent.blocks(&state, pages).filter(|block| !cached.contains(&block.start));
            in_use.for_each(|block| lister.tell(pages, Found::Block(block)));
        }
        Some(State::Slab { .. } | State::Large { .. }) | None => {
            lister.tell(pages, Found::Unparsed(extent.range()))
        }
    }
}

/// Claims the `base_block_t` that holds the huge page at `table`, and the older blocks that it links to.
fn claim_base(search: &mut Search<'_, '_>, table: u64, owner: &Owner) {
    let pages = search.pages;
    // A block begins with its size, its link, and a record of the part that is still unused.
    let block_at = |start: u64| {
        let [size, next, _, unused] = pages.words(start);
        let end =
            start.checked_add(size).filter(|_| size > 0 && size.is_multiple_of(BASE_ALIGNMENT))?;
        (start < unused && unused <= end).then_some((start..end, next))
    };
    let mut starts = (0..MAX_BASE_STEPS).map_while(|step| table.checked_sub(step * BASE_ALIGNMENT));
    let mut block = starts.find_map(block_at).filter(|(range, _)| range.contains(&table));
    while let Some((range, next)) = block
        .filter(|(it, _)| search.claims.unclaimed_from(it.start).is_some() && pages.fuel().spend(1))
    {
        search.claims.claim(range, owner);
        block = block_at(next);
    }
}
