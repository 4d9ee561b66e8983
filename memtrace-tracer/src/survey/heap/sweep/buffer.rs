//! The buffer through which a sweep reads. Neighbouring ranges share one read.

use std::ops::Range;

use crate::survey::pages::Pages;

const WORDS: usize = 16 << 10;
/// A range gets room for at least this many words, if it has so many.
pub(in crate::survey) const HEAD_WORDS: usize = 8;
/// A read begins at a cache line, both in the target and in the buffer. `Window` gives the reason.
const LINE_WORDS: usize = 8;
/// Reading through a gap of this size costs about as much as a second system call.
const MAX_GAP_BYTES: u64 = 2048;

#[repr(align(64))]
struct Aligned([u64; WORDS]);

pub(super) struct Buffer {
    words: Box<Aligned>,
    /// The addresses of each read that is planned, and the index of the word to which it goes.
    reads: Vec<(Range<u64>, usize)>,
}

fn word_count(range: &Range<u64>) -> usize {
    (range.end - range.start) as usize / 8
}

impl Buffer {
    pub(in crate::survey) fn new() -> Self {
        Self { words: Box::new(Aligned([0; _])), reads: Vec::new() }
    }

    /// Makes room for as much of `range` as fits, and returns the indices of its words. `None` if it is full.
    #[inline]
    pub(super) fn plan(&mut self, range: Range<u64>) -> Option<Range<usize>> {
        let last = self.reads.last();
        if last.is_none_or(|(read, _)| range.start.wrapping_sub(read.end) > MAX_GAP_BYTES) {
            let used = last.map_or(0, |(read, index)| index + word_count(read));
            let line = range.start - range.start % (8 * LINE_WORDS as u64);
            self.reads.push((line..line, used.next_multiple_of(LINE_WORDS)));
        }
        let (read, index) = self.reads.last_mut()?;
        let first = *index + word_count(&(read.start..range.start));
        let count =
            WORDS.checked_sub(first).filter(|&room| room >= HEAD_WORDS)?.min(word_count(&range));
        read.end = range.start + 8 * count as u64;
        Some(first..first + count)
    }

    /// Makes the reads that are planned, after which new ones can be.
    pub(super) fn fill(&mut self, pages: &Pages) -> &[u64] {
        for (read, index) in self.reads.drain(..) {
            pages.fill(read.start, &mut self.words.0[index..][..word_count(&read)]);
        }
        &self.words.0
    }
}
