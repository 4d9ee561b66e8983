//! glibc's malloc, from 2.17 on. The sums are those of `mallinfo2`, so the threads' caches count as in use.

mod arena;
mod chunks;
mod fastbins;
mod large;

use std::ops::Range;

use self::arena::Arena;
use super::{Census, Heap, Search};

const SCATTERED: &str =
    "`brk` has failed in it, so its main arena lies in pieces that cannot be found";
const INCONSISTENT: &str = "one of its arenas fails its checks";

pub(super) fn read(search: &mut Search<'_, '_>, data: Range<u64>) {
    let Some(arenas) = Arena::find_all(search.pages, data.clone()) else { return };
    let (owner, _) = search.next_owners();
    let mut census = Ok(Census::default());
    let mut main_start = None;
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
        }
        if let (Ok(census), true) = (&mut census, search.is_thorough) {
            chunks::count(search.pages, arena, index, &stretches, census);
        }
    }
    let expected = main_start
        .filter(|_| !arenas[0].is_old())
        .and_then(|start| large::total_bytes(search.pages, data, start));
    for chunk in large::find(search, expected) {
        search.claims.claim(chunk.clone(), &owner);
        if let Ok(census) = &mut census {
            census.add_in_use(0, chunk.end - chunk.start, 1);
        }
    }
    let census = (search.is_thorough || census.is_err()).then_some(census);
    search.add(Heap { allocator: "glibc", arenas: Some(arenas.len() as u64), census });
}
