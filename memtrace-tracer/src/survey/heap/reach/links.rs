//! What the first sweep keeps of the blocks' contents, so that their holders can be found.

use super::graph::Graph;
use crate::survey::heap::failure::Result;
use crate::survey::heap::sweep::Sweeper;
use crate::survey::heap::sweep::pieces::Piece;
use crate::survey::heap::table::blocks::BlockId;
use crate::survey::heap::terrain::Terrain;

/// Most loose pointers are stale, and only a few of the others are needed.
const MAX_LOOSE: usize = 1 << 17;
/// The number of a heap's pointers is estimated from this many stretches of up to this size.
const PROBES: u64 = 1024;
const PROBE_BYTES: u64 = 512;

pub(in crate::survey) struct Links {
    graph: Graph,
    /// A digest of each block, by which a later pass sees that it has changed.
    digests: Vec<u16>,
    /// The addresses of the loose pointers, each with the block that it lies in. Those blocks ascend.
    loose: Vec<(BlockId, u64)>,
}

impl Links {
    pub(in crate::survey) fn new(blocks: usize, pointers: u64) -> Self {
        // The number of pointers is an estimate, and room that is never used costs nothing.
        let graph = Graph::new(blocks, (pointers + pointers / 4) as usize);
        Self { graph, digests: Vec::with_capacity(blocks), loose: Vec::new() }
    }

    /// The pieces must come in the order of their blocks, and leave none out.
    #[inline]
    pub(in crate::survey) fn add(&mut self, piece: &Piece<'_, BlockId>, terrain: &Terrain) {
        let before = self.digests.pop_if(|_| !piece.is_first).unwrap_or(0);
        self.digests.push(before.wrapping_add(piece.digest()));
        for pointer in piece.pointers {
            match pointer.target {
                Some(target) => self.graph.add(piece.tag, target),
                None if keeps_loose(self.loose.len(), pointer.address, terrain) => {
                    self.loose.push((piece.tag, pointer.address))
                }
                None => {}
            }
        }
    }

    pub(in crate::survey) fn pointers(&self) -> u64 {
        self.graph.len()
    }

    pub(super) fn graph(&self) -> &Graph {
        &self.graph
    }

    pub(super) fn digest(&self, block: BlockId) -> u16 {
        self.digests[block as usize]
    }

    pub(super) fn loose(&self) -> &[(BlockId, u64)] {
        &self.loose
    }
}

/// Reads stretches at even steps through the `total` bytes of the blocks.
pub(in crate::survey) fn estimate_pointers(sweeper: Sweeper<'_>, total: u64) -> Result<u64> {
    let (step, mut skipped) = ((total / PROBES).max(PROBE_BYTES), 0);
    let probes = sweeper.blocks.iter().flat_map(|(_, block)| {
        let first = block.start + skipped;
        skipped = first
            .checked_sub(block.end)
            .unwrap_or_else(|| (step - (block.end - first) % step) % step);
        // Pointers are more common at the start of a block, so a small one is read whole.
        (first..block.end).step_by(step as usize).map(move |address| {
            let start = address - (address - block.start) % PROBE_BYTES;
            ((), start..block.end.min(start + PROBE_BYTES))
        })
    });
    let (mut count, mut densities) = (0.0, 0.0);
    sweeper.sweep(probes, |piece| {
        count += 1.0;
        densities += piece.targets().count() as f64 / piece.words.len() as f64;
        Ok(())
    })?;
    Ok((densities / f64::max(count, 1.0) * (total / 8) as f64) as u64)
}

/// Whether a pointer to no block is worth keeping beside those that are `kept` already.
pub(super) fn keeps_loose(kept: usize, address: u64, terrain: &Terrain) -> bool {
    kept < MAX_LOOSE && terrain.modules().at(address).is_none()
}
