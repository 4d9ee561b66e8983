//! The chunks in an arena's fastbins. They are free, but their neighbours still call them in use.

use foldhash::HashMap;

use super::arena::Arena;
use super::chunks::MIN_CHUNK_BYTES;
use crate::survey::pages::Pages;

const BITMAP_WORDS: usize = 64;
/// No two chunks begin within [`MIN_CHUNK_BYTES`], so one bit stands for so many bytes.
const BITMAP_BYTES: u64 = BITMAP_WORDS as u64 * 64 * MIN_CHUNK_BYTES;

/// A set of chunks, which takes 1/256 of the memory that they lie in.
#[derive(Default)]
pub(super) struct Fastbins {
    bitmaps: Vec<[u64; BITMAP_WORDS]>,
    /// The index of each bitmap by its number, and the same for the one that was used last.
    indices: HashMap<u64, usize>,
    last: Option<(u64, Option<usize>)>,
}

fn place(chunk: u64) -> (u64, usize, u64) {
    let bit = chunk % BITMAP_BYTES / MIN_CHUNK_BYTES;
    (chunk / BITMAP_BYTES, bit as usize / 64, 1 << (bit % 64))
}

impl Fastbins {
    /// Follows each list for as long as its chunks have the bin's size, and are new.
    pub(super) fn of(arena: &Arena, pages: &Pages) -> Self {
        let mut found = Self::default();
        for (first, size) in arena.fastbins(pages).into_iter().zip((MIN_CHUNK_BYTES..).step_by(16))
        {
            // This gives a chunk with its link, if it is one of the bin's.
            let read = |chunk: u64| {
                let [field, link] = pages.words(chunk.wrapping_add(8));
                (chunk.is_multiple_of(16) && field & !7 == size).then_some((chunk, link))
            };
            let mut next = read(first);
            while let Some((chunk, link)) = next.filter(|&(chunk, _)| found.insert(chunk)) {
                // From 2.32 on, a link is stored XORed with the page number of its own address.
                let revealed = link ^ ((chunk + 16) >> 12);
                next = read(revealed).or_else(|| read(link));
            }
        }
        found
    }

    #[inline]
    fn index_of(&mut self, number: u64) -> Option<usize> {
        match self.last {
            Some((last, index)) if last == number => index,
            _ => self.last.insert((number, self.indices.get(&number).copied())).1,
        }
    }

    /// Returns whether the chunk is new.
    fn insert(&mut self, chunk: u64) -> bool {
        let (number, word, bit) = place(chunk);
        let index = self.index_of(number).unwrap_or_else(|| {
            self.indices.insert(number, self.bitmaps.len());
            self.bitmaps.push([0; _]);
            self.last = None;
            self.bitmaps.len() - 1
        });
        let word = &mut self.bitmaps[index][word];
        std::mem::replace(word, *word | bit) & bit == 0
    }

    #[inline]
    pub(super) fn contains(&mut self, chunk: u64) -> bool {
        let (number, word, bit) = place(chunk);
        self.index_of(number).is_some_and(|index| self.bitmaps[index][word] & bit != 0)
    }
}
