//! Finds the blocks in the threads' caches, which their slabs call allocated. This knows jemalloc from 5.3 on.
//!
//! A thread has a `cache_bin_t` for each size class among its thread-local variables. Each describes a stack
//! of free blocks, and those stacks lie one after another in a block that jemalloc has allocated for itself.

use std::ops::Range;

use foldhash::HashSet;

use crate::survey::census::Search;
use crate::survey::lister::{Found, Lister};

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

/// Each run of bins among `words`. A program can have two jemallocs, and a neighbouring thread may be within reach.
fn runs_in(mut words: &[u64]) -> Vec<Vec<Bin>> {
    let mut runs = Vec::new();
    while !words.is_empty() {
        let mut bins: Vec<Bin> = Vec::new();
        for bin in words.as_chunks().0.iter().map_while(Bin::parse) {
            if bins.last().is_some_and(|last| last.stack.end != bin.stack.start) {
                break;
            }
            bins.push(bin);
        }
        let is_run = bins.len() >= MIN_BINS;
        words = &words[if is_run { bins.len() * BIN_WORDS } else { 1 }..];
        runs.extend(is_run.then_some(bins));
    }
    runs
}

/// The addresses of the blocks that are in a cache, and of those that hold the caches.
pub(super) fn blocks(search: &Search<'_, '_>, lister: Lister<'_>) -> HashSet<u64> {
    let (pages, mut blocks) = (search.pages, HashSet::default());
    let mut words = vec![0; 2 * REACH_BYTES as usize / 8];
    for &descriptor in search.descriptors {
        let start = (descriptor / 8 * 8).saturating_sub(REACH_BYTES);
        pages.fill(start, &mut words);
        for bins in runs_in(&words) {
            let stacks = bins[0].stack.start..bins[bins.len() - 1].stack.end;
            // One word of padding comes before the first stack.
            blocks.insert(stacks.start.wrapping_sub(8));
            let cached = bins.iter().flat_map(|bin| pages.each_word(bin.head..bin.stack.end));
            blocks.extend(
                cached.map(|(_, block)| block).take(MAX_BLOCKS.saturating_sub(blocks.len())),
            );
            lister.tell(pages, Found::Bookkeeping(stacks));
        }
    }
    blocks
}
