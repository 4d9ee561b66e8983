//! Lists a heap's blocks again, and keeps only how they differ from the table.

use std::ops::Range;

use fixedbitset::FixedBitSet;

use super::paths::PathId;
use crate::survey::heap::failure::Result;
use crate::survey::heap::sweep::Sweeper;
use crate::survey::heap::table::blocks::BlockId;
use crate::survey::heap::terrain::Terrain;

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

    /// In a list that grows at its head, the holder points to a block that is newer than the table. This follows
    /// such `loose` pointers through the new blocks, and calls `reach` with each old block that they lead to.
    pub(super) fn follow(
        &self,
        loose: Vec<(PathId, u64)>,
        Sweeper { target, pulse, blocks, .. }: Sweeper<'_>,
        mut reach: impl FnMut(BlockId, PathId),
    ) -> Result<()> {
        let (pages, mut seen) = (target.pages()?, FixedBitSet::with_capacity(self.new.len()));
        let mut newly_seen = |(path, address)| {
            Some((path, self.new_block_at(address).filter(|&index| !seen.put(index))?))
        };
        let mut pending: Vec<_> = loose.into_iter().filter_map(&mut newly_seen).collect();
        while let Some((path, index)) = pending.pop() {
            for (_, word) in pages.each_word(self.new[index].clone()) {
                match blocks.locate(word).filter(|hit| self.has(hit.block)) {
                    Some(hit) => reach(hit.block, path),
                    None => pending.extend(newly_seen((path, word))),
                }
            }
            pulse.advance(self.new[index].end - self.new[index].start)?;
        }
        Ok(())
    }

    /// The index of the new block that holds `address`.
    fn new_block_at(&self, address: u64) -> Option<usize> {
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
