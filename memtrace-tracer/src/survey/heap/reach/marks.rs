//! Gives each block the path by which it is reached first, and joins those that are never reached into islands.
//!
//! Marks spread breadth first, so a block goes to the holder that is the fewest pointers away. An *island* is
//! a set of unreached blocks that are joined by pointers in either direction.

use fixedbitset::FixedBitSet;

use super::frontier::Frontier;
use super::graph::Graph;
use super::paths::{NameId, PathId, Paths};
use crate::survey::heap::failure::Result;
use crate::survey::heap::pulse::Pulse;
use crate::survey::heap::table::blocks::{BlockId, Blocks};
use crate::survey::heap::table::huge;

/// A slot with this bit holds the number of a block of the same island. One without holds a path.
const UNREACHED: u32 = 1 << 31;
/// In the progress of a scan, following the pointers of one block counts as reading this many bytes.
pub(super) const BLOCK_WORK: u64 = 256;
const BATCH_EDGES: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mark {
    Reached(PathId),
    /// An island is known by its first block.
    Island(BlockId),
}

pub(super) struct Marks<'a> {
    blocks: &'a Blocks,
    graph: &'a Graph,
    /// The name of each label on a path.
    names: &'a [NameId],
    paths: Paths,
    slots: Vec<u32>,
    /// The blocks that a second holder has been seen to point to.
    shared: FixedBitSet,
    frontier: Frontier,
}

impl<'a> Marks<'a> {
    pub(super) fn new(blocks: &'a Blocks, graph: &'a Graph, names: &'a [NameId]) -> Self {
        let (count, mut slots) = (blocks.len(), huge::table(blocks.len()));
        slots.extend((0..count as BlockId).map(|block| UNREACHED | block));
        Self {
            blocks,
            graph,
            names,
            paths: Paths::new(),
            slots,
            shared: FixedBitSet::with_capacity(count),
            frontier: Frontier::new(count),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.slots.len()
    }

    pub(super) fn paths(&self) -> &Paths {
        &self.paths
    }

    pub(super) fn holder(&mut self, name: &str) -> PathId {
        self.paths.holder(name)
    }

    #[inline]
    pub(super) fn of(&self, block: BlockId) -> Mark {
        match self.slots[block as usize] {
            slot if slot & UNREACHED == 0 => Mark::Reached(slot),
            slot => Mark::Island(slot & !UNREACHED),
        }
    }

    /// Each block that has not been reached, with its island.
    pub(super) fn unreached(&self) -> impl Iterator<Item = (BlockId, BlockId)> {
        let unreached = (0..).zip(&self.slots).filter(|&(_, slot)| slot & UNREACHED != 0);
        unreached.map(|(block, slot)| (block, slot & !UNREACHED))
    }

    /// Notes a pointer to `block` from the path `from`. [`Self::spread`] then follows the block's own pointers.
    #[inline]
    pub(super) fn reach(&mut self, block: BlockId, from: PathId) {
        match self.of(block) {
            Mark::Island(_) => {
                let name = self.names[self.blocks.label(block) as usize];
                self.slots[block as usize] = self.paths.step(from, name);
                self.frontier.push(block);
            }
            Mark::Reached(path) if self.paths.root(path) != self.paths.root(from) => {
                self.shared.insert(block as usize);
            }
            Mark::Reached(_) => {}
        }
    }

    pub(super) fn spread(&mut self, pulse: &Pulse<'_>) -> Result<()> {
        let (graph, mut level) = (self.graph, Frontier::new(self.slots.len()));
        let mut batch = Vec::new();
        while self.frontier.hand_over(&mut level) {
            level.drain(|block| {
                for target in graph.targets(block) {
                    batch.push((target, self.slots[block as usize]));
                    if batch.len() == BATCH_EDGES {
                        self.reach_all(&mut batch);
                    }
                }
                pulse.advance(BLOCK_WORK)
            })?;
            self.reach_all(&mut batch);
        }
        Ok(())
    }

    /// The first loop only reads, so that its misses of the cache overlap.
    fn reach_all(&mut self, batch: &mut Vec<(BlockId, PathId)>) {
        let touched = batch.iter().map(|&(it, _)| self.slots[it as usize] ^ self.blocks.label(it));
        std::hint::black_box(touched.fold(0, u32::wrapping_add));
        batch.drain(..).for_each(|(block, from)| self.reach(block, from));
    }

    /// Joins the blocks that have not been reached into islands.
    pub(super) fn form_islands(&mut self, pulse: &Pulse<'_>) -> Result<()> {
        let graph = self.graph;
        for block in 0..self.slots.len() as BlockId {
            if let Mark::Island(_) = self.of(block) {
                for target in graph.targets(block) {
                    if let Mark::Island(_) = self.of(target) {
                        let [one, other] = [block, target].map(|it| self.first_of_island(it));
                        self.slots[one.max(other) as usize] = UNREACHED | one.min(other);
                    }
                }
                pulse.advance(BLOCK_WORK)?;
            }
        }
        // Each slot names an earlier block, whose own slot names its island by then.
        for block in 0..self.slots.len() {
            if let Mark::Island(earlier) = self.of(block as BlockId) {
                self.slots[block] = self.slots[earlier as usize];
            }
        }
        Ok(())
    }

    /// This is the search of a union-find, which halves the path as it goes.
    fn first_of_island(&mut self, mut block: BlockId) -> BlockId {
        while let Mark::Island(earlier) = self.of(block)
            && earlier != block
        {
            self.slots[block as usize] = self.slots[earlier as usize];
            block = self.slots[block as usize] & !UNREACHED;
        }
        block
    }

    /// The blocks that more than one holder reaches. Call this before [`Self::assign_islands`].
    pub(super) fn find_shared(&mut self, pulse: &Pulse<'_>) -> Result<FixedBitSet> {
        let (mut shared, mut level) = (self.shared.clone(), Frontier::new(self.slots.len()));
        shared.ones().for_each(|block| self.frontier.push(block as BlockId));
        while self.frontier.hand_over(&mut level) {
            level.drain(|block| {
                let fresh = self.graph.targets(block).filter(|&it| !shared.put(it as usize));
                fresh.for_each(|target| self.frontier.push(target));
                pulse.advance(BLOCK_WORK)
            })?;
        }
        Ok(shared)
    }

    /// Gives every block that is left a path, from the root that `root_of` chooses for its island.
    pub(super) fn assign_islands(
        &mut self,
        root_of: impl Fn(BlockId) -> PathId,
        pulse: &Pulse<'_>,
    ) -> Result<()> {
        let mut pointed_to = FixedBitSet::with_capacity(self.slots.len());
        let targets = self.unreached().flat_map(|(block, _)| self.graph.targets(block));
        targets.for_each(|target| pointed_to.insert(target as usize));
        // A path begins at a block to which nothing points. In a cycle there is none, so any will do.
        for is_cycle in [false, true] {
            for block in 0..self.slots.len() as BlockId {
                if let Mark::Island(island) = self.of(block)
                    && (is_cycle || !pointed_to[block as usize])
                {
                    self.reach(block, root_of(island));
                    if is_cycle {
                        self.spread(pulse)?;
                    }
                }
            }
            self.spread(pulse)?;
        }
        Ok(())
    }
}
