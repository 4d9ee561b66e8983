//! Gathers the blocks that a survey comes upon, in any order.

use std::ops::Range;

use foldhash::HashMap;

use super::blocks::{Blocks, Label, MAX_BLOCKS};
use crate::survey::heap::allowance::Allowance;
use crate::survey::heap::failure::{Result, ScanFailure};
use crate::survey::pages::MAX_ADDRESS;

/// A block is one word: its address in words, and below that this many bits for the label of its size.
const LABEL_BITS: u32 = 19;

pub(in crate::survey) struct Roll {
    allowance: Allowance,
    blocks: Vec<u64>,
    /// This also counts the blocks for which there was no room, so that a refusal can say what is needed.
    count: usize,
    /// Each label's size, and whether its blocks are only samples of a heap that has no list.
    kinds: Vec<(u64, bool)>,
    labels: HashMap<(u64, bool), Label>,
}

impl Roll {
    pub(in crate::survey) fn new(allowance: Allowance) -> Self {
        let (blocks, count, kinds, labels) = Default::default();
        Self { allowance, blocks, count, kinds, labels }
    }

    #[inline]
    pub(in crate::survey) fn add(&mut self, block: Range<u64>, is_sample: bool) {
        if block.is_empty() || block.end > MAX_ADDRESS || !block.start.is_multiple_of(8) {
            return;
        }
        self.count += 1;
        let kind = ((block.end - block.start).next_multiple_of(8), is_sample);
        let label = match self.labels.get(&kind) {
            Some(&label) => label,
            None if self.kinds.len() >> LABEL_BITS != 0 => return,
            None => {
                self.kinds.push(kind);
                *self.labels.entry(kind).or_insert(self.kinds.len() as Label - 1)
            }
        };
        if self.count <= self.allowance.max_blocks().min(MAX_BLOCKS) {
            self.blocks.push((block.start / 8) << LABEL_BITS | u64::from(label));
        }
    }

    /// The table of the blocks, and for each of its labels whether that is one of samples.
    pub(in crate::survey) fn finish(mut self) -> Result<(Blocks, Vec<bool>)> {
        self.allowance.check(self.count, 0, 0)?;
        if self.blocks.len() < self.count {
            return Err(ScanFailure::Countless);
        }
        self.blocks.sort_unstable();
        let (sizes, are_samples): (Vec<u64>, _) = self.kinds.into_iter().unzip();
        let unpack = |&it: &u64| ((it >> LABEL_BITS) * 8, it as Label & ((1 << LABEL_BITS) - 1));
        let fits = |index_bytes| self.allowance.check(self.count, index_bytes, 0);
        Ok((Blocks::new(self.blocks.iter().map(unpack), sizes, fits)?, are_samples))
    }
}
