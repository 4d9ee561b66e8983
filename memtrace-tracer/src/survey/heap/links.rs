//! What the first sweep keeps of the blocks' contents, so that their holders can be found.

use super::blocks::BlockId;
use super::graph::Graph;
use super::sweep::Piece;
use super::terrain::Terrain;
use crate::survey::fuel::Fuel;

/// Most loose pointers are stale, and the others matter only for the names of holders.
pub(super) const MAX_LOOSE: usize = 1 << 17;

#[derive(Default)]
pub(super) struct Links {
    graph: Graph,
    /// A digest of each block, by which a later pass sees that it has changed.
    digests: Vec<u16>,
    /// The addresses in the heap that lie in no listed block, each with the block that points there.
    loose: Vec<(BlockId, u64)>,
    /// Whether the sweep ran out of fuel, and so has taken some blocks for zeros.
    is_partial: bool,
}

impl Links {
    /// The pieces must come in the order of their blocks, and leave none out.
    #[inline]
    pub(super) fn add(&mut self, piece: &Piece<'_, BlockId>, terrain: &Terrain) {
        let before = self.digests.pop_if(|_| !piece.is_first).unwrap_or(0);
        self.digests.push(before.wrapping_add(piece.digest()));
        for pointer in piece.pointers {
            match pointer.target {
                Some(target) => self.graph.add(piece.tag, target),
                None if self.loose.len() < MAX_LOOSE
                    && terrain.module_at(pointer.address).is_none() =>
                {
                    self.loose.push((piece.tag, pointer.address));
                }
                None => {}
            }
        }
    }

    pub(super) fn note_fuel(&mut self, fuel: &Fuel) {
        self.is_partial |= fuel.is_spent();
    }

    pub(super) fn is_partial(&self) -> bool {
        self.is_partial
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
