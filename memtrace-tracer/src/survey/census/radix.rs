//! Finds the radix tree in which jemalloc or gperftools looks up a page's owner.
//!
//! Both have two levels. The root is an array among the allocator's variables, and a leaf is an array
//! with an entry for each page. An entry leads to a record that holds its own first address, and no
//! other data has that shape.

use std::ops::Range;

use crate::survey::claims::Claims;
use crate::survey::pages::{MAX_ADDRESS, Pages};

/// A leaf is given up after this many entries, and the search after this many leaves.
const MAX_ENTRIES_TRIED: usize = 64;
const MAX_LEAVES_TRIED: usize = 4096;

/// The shape of one allocator's tree.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub(super) leaf_entries: u64,
    /// The size of the allocator's pages, which need not be the kernel's.
    pub(super) page_bytes: u64,
    /// The first address of the memory that an entry's record describes.
    pub(super) start_of: fn(&Pages, u64) -> u64,
    /// Whether a word is unlike any pointer, if the entries are. Only such entries can show where the tree is.
    pub(super) is_telling: fn(u64) -> bool,
}

impl Shape {
    /// The root has a slot for each leaf that addresses of 48 bits need.
    fn root_bytes(self) -> u64 {
        8 * ((1 << 48) / self.page_bytes / self.leaf_entries)
    }

    fn leaf_bytes(self) -> u64 {
        8 * self.leaf_entries
    }
}

pub(super) struct Tree {
    shape: Shape,
    root: u64,
}

impl Tree {
    pub(super) fn find(
        shape: Shape,
        pages: &Pages,
        claims: &Claims<'_>,
        data: Range<u64>,
    ) -> Option<Self> {
        if data.end - data.start < shape.root_bytes() {
            return None;
        }
        // A page of the root covers hundreds of gigabytes, so most of it is empty.
        let is_sparse =
            |words: &[u64]| words.iter().filter(|&&word| word != 0).count() <= words.len() / 2;
        let slots = pages.each_page(data.clone()).filter(|(_, words)| is_sparse(words));
        let slots = slots.flat_map(|(start, words)| (start..).step_by(8).zip(words));
        let may_be_leaf = |&(_, leaf): &(u64, u64)| {
            leaf.is_multiple_of(8)
                && claims.is_anonymous(leaf)
                && claims.is_anonymous(leaf + shape.leaf_bytes() - 1)
        };
        let root = slots.filter(may_be_leaf).take(MAX_LEAVES_TRIED).find_map(|(slot, leaf)| {
            let mut entries =
                pages.each_word(leaf..leaf + shape.leaf_bytes()).take(MAX_ENTRIES_TRIED);
            entries.find_map(|(place, entry)| {
                (shape.is_telling)(entry).then_some(())?;
                let start = (shape.start_of)(pages, entry);
                let page = start / shape.page_bytes;
                let root = slot.checked_sub(page / shape.leaf_entries * 8)?;
                let is_in_data = data.start <= root && root + shape.root_bytes() <= data.end;
                (page % shape.leaf_entries == (place - leaf) / 8
                    && is_in_data
                    && claims.region_at(start).is_some())
                .then_some(root)
            })
        })?;
        Some(Self { shape, root })
    }

    /// The address of each leaf, with the first address that it covers.
    pub(super) fn leaves(&self, pages: &Pages) -> impl Iterator<Item = (u64, u64)> {
        let slots = pages.each_word(self.root..self.root + self.shape.root_bytes());
        let covered =
            |slot: u64| (slot - self.root) / 8 * self.shape.leaf_entries * self.shape.page_bytes;
        slots.filter(|&(_, leaf)| leaf < MAX_ADDRESS).map(move |(slot, leaf)| (leaf, covered(slot)))
    }

    /// The first address and the entry of each record, in ascending order. The entries for a record's
    /// other pages, and those that are stale, are passed over.
    pub(super) fn records(&self, pages: &Pages) -> impl Iterator<Item = (u64, u64)> {
        let Shape { page_bytes, start_of, .. } = self.shape;
        let entries = self.leaves(pages).flat_map(move |(leaf, covered)| {
            let entries = pages.each_word(leaf..leaf + self.shape.leaf_bytes());
            entries.map(move |(place, entry)| (covered + (place - leaf) / 8 * page_bytes, entry))
        });
        entries
            .filter(move |&(page, entry)| start_of(pages, entry) / page_bytes * page_bytes == page)
    }
}
