//! Lists a heap's blocks again, and keeps only how they differ from the table.

use std::ops::Range;

use fixedbitset::FixedBitSet;

use super::blocks::BlockId;
use super::failure::Result;
use super::sweep::Sweeper;
use super::terrain::Terrain;

/// A scan gives up its verdict if a pass finds more new blocks than a sixteenth of the old ones, and this many besides.
const SPARE_BLOCKS: usize = 1 << 19;

pub(super) struct Recount {
    /// The blocks of the table that are still there, or have been replaced by one of the same size.
    old: FixedBitSet,
    /// These ascend.
    new: Vec<Range<u64>>,
    bytes: u64,
    is_overrun: bool,
}

impl Recount {
    /// `are_samples` says for each label whether its heap has no list.
    pub(super) fn take(sweeper: Sweeper<'_>, are_samples: &[bool]) -> Result<(Self, Terrain)> {
        let Sweeper { target, pulse, blocks, .. } = sweeper;
        // No survey lists the samples. Whether one was freed is known to the trace, which is asked afterwards.
        let mut old = FixedBitSet::with_capacity(blocks.len());
        old.extend(
            (0..blocks.len()).filter(|&it| are_samples[blocks.label(it as BlockId) as usize]),
        );
        let mut recount = Self { old, new: Vec::new(), bytes: 0, is_overrun: false };
        let terrain = target.list(pulse, &mut |block| {
            let size = block.end - block.start;
            recount.bytes = recount.bytes.saturating_add(size);
            match blocks
                .locate(block.start)
                .filter(|it| it.is_start && blocks.size(it.block) == size)
            {
                Some(hit) => recount.old.insert(hit.block as usize),
                None if recount.new.len() < SPARE_BLOCKS + blocks.len() / 16 => {
                    recount.new.push(block)
                }
                None => recount.is_overrun = true,
            }
        })?;
        recount.new.sort_unstable_by_key(|block| block.start);
        Ok((recount, terrain))
    }

    pub(super) fn has(&self, block: BlockId) -> bool {
        self.old[block as usize]
    }

    pub(super) fn new_blocks(&self) -> &[Range<u64>] {
        &self.new
    }

    /// The index of the new block that holds `address`.
    pub(super) fn new_block_at(&self, address: u64) -> Option<usize> {
        let index = self.new.partition_point(|block| block.start <= address).checked_sub(1)?;
        self.new[index].contains(&address).then_some(index)
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(super) fn is_overrun(&self) -> bool {
        self.is_overrun
    }
}
