//! Walks an arena's chunks from one header to the next.
//!
//! A header is two words: the size of the chunk before, if that is free, and this chunk's own size and
//! flags. A chunk is in a bin if the next header lacks `PREV_INUSE`, so no bin need be followed.

use std::ops::Range;

use super::arena::{Arena, Stretch};
use super::fastbins::Fastbins;
use super::tcache::Tcaches;
use crate::survey::census::Census;
use crate::survey::lister::{Found, Lister};
use crate::survey::pages::Pages;
use crate::survey::window::Window;
use crate::target::page_bytes;

const PREV_INUSE: u64 = 1;
pub(super) const IS_MMAPPED: u64 = 2;
const FLAGS: u64 = 7;
pub(super) const HEADER_BYTES: u64 = 16;
pub(super) const MIN_CHUNK_BYTES: u64 = 32;
const MAX_FAST_BYTES: u64 = 176;
/// `malloc_trim` leaves this much of a free chunk alone, for its header and its links.
const LINKS_BYTES: u64 = 48;
/// After a chunk of this size the next is likely to be large too, so only its header and its links are read.
const LARGE_BYTES: u64 = 8 << 10;
/// A chunk under this size lies wholly in the pages of its own header and the next, so it is resident.
const SMALL_BYTES: u64 = 4 << 10;
/// A walk that has lost its way goes on where this many headers in a row agree with each other.
const SURE_HEADERS: usize = 6;

struct Walk<'a> {
    pages: &'a Pages,
    census: &'a mut Census,
    fastbins: Fastbins,
    arena: usize,
    window: Window<'a>,
    /// How many small chunks of each size are in use, and how many are free. A heap can have hundreds of
    /// millions, so they go into the census all at once.
    small: [[u64; 2]; SMALL_BYTES as usize / 16],
    /// The free chunks that lie just behind the walk. A trim would first join them into one.
    free_run: Range<u64>,
    listing: Option<&'a (Lister<'a>, Tcaches<'a>)>,
}

/// Adds the chunks of the arena with this `index` to the census.
pub(super) fn count(
    pages: &Pages,
    arena: &Arena,
    index: usize,
    stretches: &[Stretch],
    census: &mut Census,
    listing: Option<&(Lister<'_>, Tcaches<'_>)>,
) {
    let fastbins = Fastbins::of(arena, pages);
    let mut walk = Walk {
        pages,
        census,
        fastbins,
        arena: index,
        window: Window::new(pages),
        small: [[0; 2]; _],
        free_run: 0..0,
        listing,
    };
    stretches.iter().for_each(|stretch| walk.through(stretch, arena.is_main()));
    for (size, [used, free]) in (0..).step_by(16).zip(walk.small) {
        walk.census.add_in_use(index, size, used);
        walk.census.add_free(index, size, size * free, size * free);
    }
}

/// The size in a header, if a chunk at `chunk` can have that and still end by `end`.
#[inline]
fn size_of(chunk: u64, field: u64, end: u64) -> Option<u64> {
    let size = field & !FLAGS;
    let is_sound = size >= MIN_CHUNK_BYTES && size.is_multiple_of(16) && field & IS_MMAPPED == 0;
    (is_sound && size <= end - chunk).then_some(size)
}

impl Walk<'_> {
    fn through(&mut self, stretch: &Stretch, is_main: bool) {
        let end = stretch.used.end;
        // A heap that is not the last ends in one or two headers that only mark its end.
        let last = stretch.top.unwrap_or(end.saturating_sub(MIN_CHUNK_BYTES + 15)).min(end);
        let mut chunk = stretch.first_chunk.min(end);
        self.census.add_overhead(self.arena, chunk.saturating_sub(stretch.used.start));
        let mut field = self.window.pair(chunk, end - chunk)[1];
        while chunk < last && !self.pages.fuel().is_spent() {
            // The top chunk has taken in this one since the arena was read.
            if stretch.top.is_some()
                && field & !FLAGS >= end - chunk
                && field & !FLAGS <= stretch.reserved.end - chunk
            {
                break;
            }
            // The step moves the window on, so these are taken first.
            let first_words =
                self.listing.map(|_| self.window.pair(chunk + HEADER_BYTES, end - chunk));
            let Some((size, next_field)) = self.step(chunk, field, end) else {
                let found = self.find_the_way(chunk + 16..last, end);
                self.census.add_unknown(self.pages.map().resident_bytes(chunk..found));
                self.listing.inspect(|(it, _)| it.tell(self.pages, Found::Unparsed(chunk..found)));
                (chunk, field) = (found, self.window.pair(found, end - found)[1]);
                continue;
            };
            if next_field & PREV_INUSE == 0
                || size <= MAX_FAST_BYTES && self.fastbins.contains(chunk)
            {
                self.add_free(chunk..chunk + size);
            } else {
                self.add_in_use(chunk, size, first_words);
            }
            (chunk, field) = (chunk + size, next_field);
        }
        match stretch.top {
            Some(_) => self.add_free(chunk..end),
            None => self.census.add_overhead(self.arena, end - chunk),
        }
        // `malloc_trim` shortens the main arena's top, and leaves that of a thread's arena alone.
        self.end_free_run(is_main || stretch.top.is_none());
    }

    /// The size of a chunk and the size field of the next, if the two headers agree.
    #[inline]
    fn step(&mut self, chunk: u64, field: u64, end: u64) -> Option<(u64, u64)> {
        let size = size_of(chunk, field, end)?;
        let next = chunk + size;
        let [before, next_field] =
            self.window.pair(next, if size >= LARGE_BYTES { MIN_CHUNK_BYTES } else { end - next });
        (next_field & PREV_INUSE != 0 || before == size).then_some((size, next_field))
    }

    #[inline]
    fn add_in_use(&mut self, chunk: u64, size: u64, first_words: Option<[u64; 2]>) {
        match size {
            ..SMALL_BYTES => self.small[size as usize / 16][0] += 1,
            _ => self.census.add_in_use(self.arena, size, 1),
        }
        let block = chunk + HEADER_BYTES;
        if let Some(((lister, tcaches), words)) = self.listing.zip(first_words)
            && !tcaches.contain(block, words)
        {
            // A block in use also has the first word of the next header.
            lister.tell(self.pages, Found::Block(block..chunk + size + 8));
        }
    }

    #[inline]
    fn add_free(&mut self, chunk: Range<u64>) {
        if self.free_run.end != chunk.start {
            match self.free_run.end - self.free_run.start {
                size @ ..SMALL_BYTES => self.small[size as usize / 16][1] += 1,
                _ => self.end_free_run(true),
            }
            self.free_run.start = chunk.start;
        }
        self.free_run.end = chunk.end;
    }

    fn end_free_run(&mut self, is_trimmed: bool) {
        let (run, page) = (std::mem::take(&mut self.free_run), page_bytes());
        let size = run.end - run.start;
        self.census.add_free(self.arena, size, size, self.pages.map().resident_bytes(run.clone()));
        if is_trimmed && size > page {
            let whole_pages =
                (run.start + LINKS_BYTES).next_multiple_of(page)..run.end / page * page;
            let resident = self.pages.map().resident_bytes(whole_pages);
            self.census.add_returnable(self.arena, size, resident);
        }
    }

    /// The first address in `range` that is surely a chunk's, or else the end of the range.
    fn find_the_way(&mut self, range: Range<u64>, end: u64) -> u64 {
        let mut chunk = range.start;
        while let Some(present) = self.pages.map().first_present(chunk..range.end) {
            chunk = present;
            let field = self.window.pair(chunk, end - chunk)[1];
            if size_of(chunk, field, end).is_some() && self.is_sure(chunk, range.end, end) {
                return chunk;
            }
            chunk += 16;
        }
        range.end
    }

    fn is_sure(&self, mut chunk: u64, last: u64, end: u64) -> bool {
        for _ in 0..SURE_HEADERS {
            let Some(size) = size_of(chunk, self.pages.word(chunk + 8), end) else { return false };
            chunk += size;
            let [before, field] = self.pages.words(chunk);
            if field & PREV_INUSE == 0 && before != size || chunk > last + MIN_CHUNK_BYTES {
                return false;
            }
            if chunk >= last {
                break;
            }
        }
        true
    }
}
