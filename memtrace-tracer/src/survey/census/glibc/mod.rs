//! glibc's malloc, from 2.17 on. The sums are those of `mallinfo2`, so the threads' caches count as in use.

mod arena;
mod chunks;
mod fastbins;
mod large;
mod tcache;

use std::ops::Range;

use self::arena::Arena;
use self::tcache::Tcaches;
use super::{Census, Heap, Search};
use crate::survey::lister::Found;
use crate::target::page_bytes;

pub(super) const NAME: &str = "glibc";
const SCATTERED: &str =
    "`brk` has failed in it, so its main arena lies in pieces that cannot be found";
const INCONSISTENT: &str = "one of its arenas fails its checks";

pub(super) fn read(search: &mut Search<'_, '_>, data: Range<u64>) {
    let Some(arenas) = Arena::find_all(search.pages, data.clone()) else { return };
    let (owner, _) = search.next_owners();
    let mut census = Ok(Census::default());
    let mut main_start = None;
    let (pages, lister) = (search.pages, search.lister);
    let listing = lister.map(|it| (it, Tcaches::new(pages, search.claims, data.clone())));
    let tell = |found| _ = lister.map(|lister| lister.tell(pages, found));
    // A bin points at the header of a free chunk, which lies in the last word of the block before.
    tell(Found::Bookkeeping(arenas[0].range()));
    for (index, arena) in arenas.iter().enumerate() {
        let Some(stretches) = arena.stretches(search.pages, search.claims) else {
            if arena.is_main() {
                search.claims.claim(search.claims.program_break(), &owner);
            }
            census = Err(if arena.is_scattered(search.pages) { SCATTERED } else { INCONSISTENT });
            continue;
        };
        stretches.iter().for_each(|stretch| search.claims.claim(stretch.reserved.clone(), &owner));
        if arena.is_main() {
            main_start = stretches.first().map(|stretch| stretch.used.start);
            // A static program keeps its first thread's variables in the page in which the heap begins.
            main_start.inspect(|&start| tell(Found::Unparsed(start - start % page_bytes()..start)));
        }
        if let (Ok(census), true) = (&mut census, search.is_thorough) {
            chunks::count(pages, arena, index, &stretches, census, listing.as_ref());
        }
    }
    let expected = main_start
        .filter(|_| !arenas[0].is_old())
        .and_then(|start| large::total_bytes(search.pages, data, start));
    for chunk in large::find(search, expected) {
        search.claims.claim(chunk.clone(), &owner);
        if let Ok(census) = &mut census {
            census.add_in_use(0, chunk.end - chunk.start, 1);
            tell(Found::Block(chunk.start + chunks::HEADER_BYTES..chunk.end));
        }
    }
    let census = (search.is_thorough || census.is_err()).then_some(census);
    search.add(Heap { allocator: NAME, arenas: Some(arenas.len() as u64), census });
}
