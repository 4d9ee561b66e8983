//! One `edata_t`, which jemalloc 5.2 calls `extent_t`.

use std::ops::Range;

use crate::survey::pages::{MAX_ADDRESS, Pages};

/// A slab's record has a bit for each of its blocks from this offset on, which is set while that is free.
const BITMAP: u64 = 64;

pub(super) struct Extent {
    /// The tree's entry, which has the size class above the record's address.
    entry: u64,
    bits: u64,
    range: Range<u64>,
    /// The size of jemalloc's pages, which need not be the kernel's.
    page_bytes: u64,
}

pub(super) enum State {
    /// It is cut into blocks of one `class` of size, of which so many are `free`.
    Slab { class: u64, free: u64 },
    /// It is one block.
    Large { usable: u64 },
    /// It is free, and waits to be given back. jemalloc calls that dirty or muzzy.
    Unpurged,
    /// It is free, and only its addresses are kept.
    Retained,
}

/// The low bits of an entry are flags.
pub(super) fn record_of(entry: u64) -> u64 {
    entry & ((1 << 48) - 64)
}

/// Whether a word has a size class above its address, other than the smallest.
pub(super) fn has_class(entry: u64) -> bool {
    (1..256).contains(&(entry >> 48))
}

impl Extent {
    pub(super) fn read(pages: &Pages, start: u64, entry: u64, page_bytes: u64) -> Option<Self> {
        let [bits, _, size_and_serial] = pages.words(record_of(entry));
        let size = size_and_serial & !(page_bytes - 1);
        (1..MAX_ADDRESS).contains(&size).then(|| Self {
            entry,
            bits,
            range: start..start + size,
            page_bytes,
        })
    }

    pub(super) fn record(&self) -> u64 {
        record_of(self.entry)
    }

    pub(super) fn range(&self) -> Range<u64> {
        self.range.clone()
    }

    pub(super) fn page_bytes(&self) -> u64 {
        self.page_bytes
    }

    pub(super) fn size(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// The addresses of the blocks that are allocated in it.
    pub(super) fn blocks(&self, state: &State, pages: &Pages) -> impl Iterator<Item = Range<u64>> {
        let (first, size, count, free): (_, _, _, Vec<u64>) = match *state {
            State::Slab { class, .. } => {
                let count = self.size() / class;
                let word = |index: u64| pages.word(self.record() + BITMAP + 8 * index);
                (self.range.start, class, count, (0..count.div_ceil(64)).map(word).collect())
            }
            // A large block begins at a random place in its first page.
            State::Large { usable } => (pages.word(self.record() + 8), usable, 1, vec![0]),
            State::Unpurged | State::Retained => (0, 0, 0, Vec::new()),
        };
        let is_used = move |&index: &u64| {
            free.get(index as usize / 64).is_some_and(|bits| bits >> (index % 64) & 1 == 0)
        };
        let used = (0..if self.range.contains(&first) { count } else { 0 }).filter(is_used);
        used.map(move |index| first + index * size..first + (index + 1) * size)
    }

    /// `width` bits of the record's first word, from bit `first` up.
    pub(super) fn field(&self, first: u32, width: u32) -> u64 {
        self.bits >> first & ((1 << width) - 1)
    }

    pub(super) fn arena(&self) -> usize {
        self.field(0, 12) as usize
    }

    /// Whether it is a slab, or was one before it was freed.
    pub(super) fn is_slab(&self) -> bool {
        self.entry & 1 == 1
    }

    /// The index of its size class, as the tree has it.
    pub(super) fn class_index(&self) -> u64 {
        self.entry >> 48
    }
}
