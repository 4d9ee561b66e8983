//! Finds the blocks in the threads' caches, which their slabs call allocated. This knows jemalloc from 5.3 on.
//!
//! A thread has a `cache_bin_t` for each size class among its thread-local variables. Each describes a stack
//! of free blocks, and those stacks lie one after another in a block that jemalloc has allocated for itself.

use std::ops::Range;

use foldhash::HashSet;

use crate::survey::census::Search;
use crate::survey::lister::{Found, Lister};
use crate::survey::pages::Pages;

/// The bins are looked for this far on both sides of a thread's descriptor.
const REACH_BYTES: u64 = 32 << 10;
const BIN_WORDS: usize = 3;
/// So many bins in a row, each beginning where the last one ends, are no accident.
const MIN_BINS: usize = 8;
const MAX_BLOCKS: usize = 1 << 20;

struct Bin {
    stack: Range<u64>,
    /// The blocks lie from here to the end of the stack. Before it are those that have been handed out.
    head: u64,
}

impl Bin {
    /// A bin keeps only the low 16 bits of the two ends of its stack.
    fn parse(&[head, _, ends]: &[u64; BIN_WORDS]) -> Option<Self> {
        let (full, empty) = ((ends >> 16) as u16, (ends >> 32) as u16);
        let end = head.checked_add(empty.wrapping_sub(head as u16).into())?;
        let start = end.checked_sub(empty.wrapping_sub(full).into())?;
        let is_sound = start < end && start <= head && (head | start | end).is_multiple_of(8);
        is_sound.then_some(Self { stack: start..end, head })
    }
}

/// The bins with which `words` begin, as long as each stack starts where the last one ends.
fn bins_in(words: &[u64]) -> Vec<Bin> {
    let mut end = None;
    let follows = |bin: &Bin| end.replace(bin.stack.end).is_none_or(|end| end == bin.stack.start);
    words.as_chunks().0.iter().map_while(Bin::parse).take_while(follows).collect()
}

/// The cache of one thread.
pub(in crate::survey) struct ThreadCache {
    /// The address of the first bin.
    bins: u64,
    bin_count: usize,
    stacks: Range<u64>,
}

impl ThreadCache {
    /// Each cache among `words`, which lie from `start` on. A program can have two jemallocs, and a neighbouring
    /// thread may be within reach.
    fn all_in(start: u64, words: &[u64]) -> Vec<Self> {
        let (mut caches, mut index) = (Vec::new(), 0);
        while index < words.len() {
            let bins = bins_in(&words[index..]);
            if bins.len() < MIN_BINS {
                index += 1;
                continue;
            }
            let stacks = bins[0].stack.start..bins[bins.len() - 1].stack.end;
            caches.push(Self { bins: start + 8 * index as u64, bin_count: bins.len(), stacks });
            index += bins.len() * BIN_WORDS;
        }
        caches
    }

    /// The most that [`Self::blocks`] reads.
    pub(in crate::survey) fn bytes(&self) -> u64 {
        self.stacks.end - self.stacks.start
    }

    /// The addresses of the blocks that are in the cache now.
    pub(in crate::survey) fn blocks(&self, pages: &Pages) -> impl Iterator<Item = u64> {
        let mut words = vec![0; self.bin_count * BIN_WORDS];
        pages.fill(self.bins, &mut words);
        let filled = bins_in(&words).into_iter().map(|bin| bin.head..bin.stack.end);
        filled.flat_map(|stack| pages.each_word(stack)).map(|(_, block)| block)
    }
}

/// The addresses of the blocks that are in a cache, and of those that hold the caches.
pub(super) fn blocks(search: &Search<'_, '_>, lister: Lister<'_>) -> HashSet<u64> {
    let (pages, mut blocks) = (search.pages, HashSet::default());
    let mut words = vec![0; 2 * REACH_BYTES as usize / 8];
    for &descriptor in search.descriptors {
        let start = (descriptor / 8 * 8).saturating_sub(REACH_BYTES);
        pages.fill(start, &mut words);
        for cache in ThreadCache::all_in(start, &words) {
            // One word of padding comes before the first stack.
            blocks.insert(cache.stacks.start.wrapping_sub(8));
            blocks.extend(cache.blocks(pages).take(MAX_BLOCKS.saturating_sub(blocks.len())));
            lister.tell(pages, Found::Bookkeeping(cache.stacks.clone()));
            lister.tell(pages, Found::Cache(cache));
        }
    }
    blocks
}
