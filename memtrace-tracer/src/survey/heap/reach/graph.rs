//! The pointers between a heap's blocks, in four bytes each.

use crate::survey::heap::table::blocks::{BlockId, MAX_BLOCKS};
use crate::survey::heap::table::huge;

/// Edges are filed under buckets of this many sources. Each edge says which of them it comes from.
const BUCKET_BLOCKS: u32 = 8;
const TARGET_BITS: u32 = MAX_BLOCKS.ilog2();

pub(super) struct Graph {
    /// The index of the first edge of each bucket.
    starts: Vec<u32>,
    edges: Vec<u32>,
}

impl Graph {
    /// A graph with room for so many blocks and edges.
    pub(super) fn new(blocks: usize, edges: usize) -> Self {
        Self { starts: huge::table(blocks / BUCKET_BLOCKS as usize + 1), edges: huge::table(edges) }
    }

    /// The sources must come in ascending order.
    #[inline]
    pub(super) fn add(&mut self, source: BlockId, target: BlockId) {
        let (bucket, edge) =
            (source / BUCKET_BLOCKS, (source % BUCKET_BLOCKS) << TARGET_BITS | target);
        self.starts.resize(bucket as usize + 1, self.edges.len() as u32);
        // A vector has three pointers in a row to its one block.
        if source != target && self.edges_of(bucket).last() != Some(&edge) {
            self.edges.push(edge);
        }
    }

    pub(super) fn len(&self) -> u64 {
        self.edges.len() as u64
    }

    #[inline]
    fn edges_of(&self, bucket: u32) -> &[u32] {
        let start = |bucket: u32| {
            self.starts.get(bucket as usize).map_or(self.edges.len(), |&it| it as usize)
        };
        &self.edges[start(bucket)..start(bucket + 1)]
    }

    #[inline]
    pub(super) fn targets(&self, source: BlockId) -> impl Iterator<Item = BlockId> {
        let (edges, own) = (self.edges_of(source / BUCKET_BLOCKS), source % BUCKET_BLOCKS);
        let first = edges.partition_point(|edge| edge >> TARGET_BITS < own);
        let own_edges = edges[first..].iter().take_while(move |&edge| edge >> TARGET_BITS == own);
        own_edges.map(|edge| edge & (MAX_BLOCKS as u32 - 1))
    }
}
