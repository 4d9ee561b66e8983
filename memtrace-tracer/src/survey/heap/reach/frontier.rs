//! The blocks whose pointers are to be followed next.

use fixedbitset::FixedBitSet;

use crate::survey::heap::failure::Result;
use crate::survey::heap::table::blocks::BlockId;

/// One table can point to every block of a heap. So once the list has this share of them, a bitmap takes the rest.
const LISTED_SHARE: usize = 64;

pub(super) struct Frontier {
    listed: Vec<BlockId>,
    /// This has no bits until it is first needed.
    others: FixedBitSet,
    blocks: usize,
}

impl Frontier {
    pub(super) fn new(blocks: usize) -> Self {
        Self { listed: Vec::new(), others: FixedBitSet::new(), blocks }
    }

    fn is_list_full(&self) -> bool {
        self.listed.len() > self.blocks / LISTED_SHARE
    }

    #[inline]
    pub(super) fn push(&mut self, block: BlockId) {
        if self.is_list_full() {
            self.others.grow(self.blocks);
            self.others.insert(block as usize);
        } else {
            self.listed.push(block);
        }
    }

    /// Moves all its blocks to `empty`, and returns whether there were any.
    #[inline]
    pub(super) fn hand_over(&mut self, empty: &mut Self) -> bool {
        std::mem::swap(self, empty);
        !empty.listed.is_empty()
    }

    #[inline]
    pub(super) fn drain(&mut self, mut visit: impl FnMut(BlockId) -> Result<()>) -> Result<()> {
        if self.is_list_full() {
            self.others.ones().try_for_each(|block| visit(block as BlockId))?;
            self.others.clear();
        }
        self.listed.drain(..).try_for_each(visit)
    }
}
