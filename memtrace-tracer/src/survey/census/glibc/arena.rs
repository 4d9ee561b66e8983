//! Finds glibc's arenas, each a `struct malloc_state`, and the memory that they manage.
//!
//! The fields before `top` differ between releases, so all offsets here count from that one.

use std::ops::Range;

use crate::survey::claims::Claims;
use crate::survey::pages::{MAX_ADDRESS, Pages};
use crate::target::page_bytes;

/// The last of the 127 bins is never used, so it always points at itself.
const LAST_BIN: u64 = 16 + 126 * 16;
const NEXT: u64 = 2064;
/// This is `attached_threads` from 2.23 on, and in Red Hat's 2.17. Where that is missing, the fields
/// after it lie a word earlier.
const ATTACHED_THREADS: u64 = 2080;
/// Where `top` lies in an arena: from 2.27 on; before that; and from 2.43 on, which has no fastbins.
const TOP_OFFSETS: [u64; 3] = [96, OLD_TOP_OFFSET, BARE_TOP_OFFSET];
const OLD_TOP_OFFSET: u64 = 88;
const BARE_TOP_OFFSET: u64 = 8;
const FASTBINS: usize = 10;
/// The bit in `flags` that is set once `brk` has failed.
const NONCONTIGUOUS: u64 = 2 << 32;

/// A thread's arena takes memory in heaps of this size, which are aligned to it.
const HEAP_BYTES: u64 = 64 << 20;
/// glibc makes eight for each core.
const MAX_ARENAS: usize = 8192;
/// This many heaps hold 4 TiB.
const MAX_HEAPS: usize = 1 << 16;
/// A busy arena may change between two reads, so it is read again this many times.
const ATTEMPTS: usize = 16;

pub(super) struct Arena {
    address: u64,
    top_offset: u64,
    is_main: bool,
}

/// Chunks that lie one after another.
pub(super) struct Stretch {
    /// All the addresses that the stretch may grow into.
    pub(super) reserved: Range<u64>,
    /// The part that the arena counts as its own.
    pub(super) used: Range<u64>,
    pub(super) first_chunk: u64,
    /// The free chunk at the end of the arena's last stretch.
    pub(super) top: Option<u64>,
}

impl Arena {
    /// Finds the main arena among the variables at `data`, and returns it with all the others.
    pub(super) fn find_all(pages: &Pages, data: Range<u64>) -> Option<Vec<Self>> {
        let empty_bins = pages.each_word(data).filter(|&(at, word)| word == at.wrapping_sub(16));
        let mut tops = empty_bins.filter_map(|(bin, _)| bin.checked_sub(LAST_BIN));
        tops.find_map(|top| {
            TOP_OFFSETS.into_iter().find_map(|it| Self::ring(pages, top.checked_sub(it)?, it))
        })
    }

    /// Follows `next` from the arena at `main`. Only the right address and layout lead back there.
    fn ring(pages: &Pages, main: u64, top_offset: u64) -> Option<Vec<Self>> {
        let mut arenas = vec![Self { address: main, top_offset, is_main: true }];
        while arenas.len() <= MAX_ARENAS {
            match pages.word(arenas.last()?.field(NEXT)) {
                next if next == main => {
                    // A new arena is linked in right after the main one.
                    arenas[1..].reverse();
                    return Some(arenas);
                }
                next if next < MAX_ADDRESS
                    && pages.fuel().spend(1)
                    && next != 0
                    && pages.word(next - next % HEAP_BYTES) == next =>
                {
                    arenas.push(Self { address: next, top_offset, is_main: false });
                }
                _ => return None,
            }
        }
        None
    }

    fn field(&self, offset: u64) -> u64 {
        self.address + self.top_offset + offset
    }

    /// The addresses of its fastbins and its bins.
    pub(super) fn range(&self) -> Range<u64> {
        self.address..self.field(NEXT)
    }

    pub(super) fn is_main(&self) -> bool {
        self.is_main
    }

    /// Whether this is glibc 2.26 or older.
    pub(super) fn is_old(&self) -> bool {
        self.top_offset == OLD_TOP_OFFSET
    }

    pub(super) fn is_scattered(&self, pages: &Pages) -> bool {
        self.is_main && pages.word(self.address) & NONCONTIGUOUS != 0
    }

    /// The first chunk of each fastbin.
    pub(super) fn fastbins(&self, pages: &Pages) -> [u64; FASTBINS] {
        match self.top_offset {
            BARE_TOP_OFFSET => [0; _],
            _ => pages.fresh(self.field(0) - 8 * FASTBINS as u64),
        }
    }

    /// The arena's memory, or `None` if the arena fails its checks.
    pub(super) fn stretches(&self, pages: &Pages, claims: &Claims<'_>) -> Option<Vec<Stretch>> {
        if self.is_scattered(pages) {
            return None;
        }
        (0..ATTEMPTS).find_map(|_| {
            let fields: [u64; 263] = pages.fresh(self.field(0));
            let (top, threads) = (fields[0], ATTACHED_THREADS as usize / 8);
            // No arena has as many threads as its smallest heap has bytes.
            let system = threads + usize::from(fields[threads] < 32 << 10);
            match self.is_main {
                _ if top >= MAX_ADDRESS => None,
                true if fields[system] == 0 => Some(Vec::new()),
                true => main_stretch(pages, claims, top, fields[system]).map(|it| vec![it]),
                false => self.heaps(pages, top, self.field(8 * (system as u64 + 2))),
            }
        })
    }

    /// Follows a thread's heaps from the last, which holds `top`, to the first, which holds the arena.
    fn heaps(&self, pages: &Pages, top: u64, arena_end: u64) -> Option<Vec<Stretch>> {
        let header_bytes = self.address % HEAP_BYTES;
        let (mut stretches, mut heap) = (Vec::new(), top - top % HEAP_BYTES);
        while stretches.len() < MAX_HEAPS {
            let [arena, previous, size] = pages.fresh(heap);
            if arena != self.address || size > HEAP_BYTES || !heap.is_multiple_of(HEAP_BYTES) {
                return None;
            }
            let is_first = heap + header_bytes == self.address;
            stretches.push(Stretch {
                reserved: heap..heap + HEAP_BYTES,
                used: heap..heap + size,
                first_chunk: if is_first { arena_end } else { heap + header_bytes }
                    .next_multiple_of(16),
                top: stretches.is_empty().then_some(top),
            });
            if is_first {
                return Some(stretches);
            }
            heap = previous;
        }
        None
    }
}

/// The main arena ends where its top chunk does, and began `system_bytes` before that.
fn main_stretch(
    pages: &Pages,
    claims: &Claims<'_>,
    top: u64,
    system_bytes: u64,
) -> Option<Stretch> {
    let end = match pages.fresh(top) {
        // In a growing heap, the top chunk often lies in a page that is newer than the survey's view of what is
        // resident, or that `malloc` is about to touch. The arena begins in the first page of the `brk` heap.
        [_, 0] => (claims.program_break().start.checked_add(system_bytes)?)
            .checked_next_multiple_of(page_bytes())?,
        [_, size] if size & 7 == 1 => top.checked_add(size & !7)?,
        _ => return None,
    };
    let start = end.checked_sub(system_bytes)?;
    let is_sound =
        end < MAX_ADDRESS && end.is_multiple_of(page_bytes()) && (start..end).contains(&top);
    // The first chunk has no chunk before it, and says that one is in use. It is also the first to go to swap.
    let first_chunk = start.next_multiple_of(16);
    let is_first = pages.word(first_chunk + 8) & 7 == 1 || !pages.map().is_present(first_chunk);
    (is_sound && claims.is_anonymous(start) && is_first).then_some(Stretch {
        reserved: start..end,
        used: start..end,
        first_chunk,
        top: Some(top),
    })
}
