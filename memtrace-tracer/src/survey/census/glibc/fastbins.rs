//! The chunks in an arena's fastbins. They are free, but their neighbours still call them in use.

use foldhash::HashMap;

use super::arena::Arena;
use crate::survey::pages::Pages;

/// No two chunks begin within this many bytes, so one bit stands for so many.
const MIN_CHUNK_BYTES: u64 = 32;
const BITMAP_WORDS: usize = 64;
const BITMAP_BYTES: u64 = BITMAP_WORDS as u64 * 64 * MIN_CHUNK_BYTES;

/// A set of chunks, which takes 1/256 of the memory that they lie in.
#[derive(Default)]
pub(super) struct Fastbins(HashMap<u64, Box<[u64; BITMAP_WORDS]>>);

fn place(chunk: u64) -> (u64, usize, u64) {
    let bit = chunk % BITMAP_BYTES / MIN_CHUNK_BYTES;
    (chunk / BITMAP_BYTES, bit as usize / 64, 1 << (bit % 64))
}

impl Fastbins {
    /// Follows each list for as long as its chunks have the bin's size, and are new.
    pub(super) fn of(arena: &Arena, pages: &Pages) -> Self {
        let mut found = Self::default();
        for (mut chunk, size) in
            arena.fastbins(pages).into_iter().zip((MIN_CHUNK_BYTES..).step_by(16))
        {
            let is_in_bin = |chunk: u64| {
                chunk != 0 && chunk.is_multiple_of(16) && pages.word(chunk + 8) & !7 == size
            };
            while is_in_bin(chunk) && found.insert(chunk) {
                let (field, link) = (chunk + 16, pages.word(chunk + 16));
                // From 2.32 on, a link is stored XORed with the page number of its own address.
                let revealed = link ^ (field >> 12);
                chunk = if revealed == 0 || is_in_bin(revealed) { revealed } else { link };
            }
        }
        found
    }

    fn insert(&mut self, chunk: u64) -> bool {
        let (bitmap, word, bit) = place(chunk);
        let word = &mut self.0.entry(bitmap).or_insert_with(|| Box::new([0; _]))[word];
        std::mem::replace(word, *word | bit) & bit == 0
    }

    #[inline]
    pub(super) fn contains(&self, chunk: u64) -> bool {
        let (bitmap, word, bit) = place(chunk);
        !self.0.is_empty() && self.0.get(&bitmap).is_some_and(|bitmap| bitmap[word] & bit != 0)
    }
}
