//! The memory of an allocator that has no census. Only its total can be told.

use std::ops::Range;

use super::{Heap, Search};
use crate::survey::images::Image;
use crate::survey::pointers::claim_reached;

/// mimalloc asks the kernel for addresses in this range, where the kernel itself puts nothing.
const MIMALLOC_HINTS: Range<u64> = 2 << 40..32 << 40;
/// How far the pointers in an allocator's own library are followed.
const DEPTH: usize = 2;

/// Looks for the allocators of `image`, which is one of `images`.
pub(super) fn read(search: &mut Search<'_, '_>, image: &Image, images: &[Image]) {
    for &allocator in image.allocators() {
        let has_census = ["glibc", "musl"].contains(&allocator);
        if has_census || search.heaps.iter().any(|heap| heap.allocator == allocator) {
            continue;
        }
        let (owner, _) = search.next_owners();
        for region in search.claims.regions().iter().filter(|region| region.is_anonymous()) {
            // Newer releases name their mappings, where the kernel allows that.
            let is_named = region.mapping.path.to_string_lossy().contains("malloc");
            if is_named || allocator == "mimalloc" && MIMALLOC_HINTS.contains(&region.range().start)
            {
                search.claims.claim(region.range(), &owner);
            }
        }
        // A program's variables point to much else, but those of the allocator's own library do not.
        // The library that exports `malloc` may only pass its calls on to another, as TBB's does.
        for library in images
            .iter()
            .filter(|it| !it.is_program && !image.is_program && it.name.contains("alloc"))
        {
            claim_reached(search.pages, search.claims, &library.data, DEPTH, &owner);
        }
        // If no other allocator uses the `brk` heap, it is this one's.
        search.claims.claim(search.claims.program_break(), &owner);
        search.heaps.push(Heap { allocator, arenas: None, census: None });
    }
}
