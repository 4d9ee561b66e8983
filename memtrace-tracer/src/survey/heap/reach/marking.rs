//! Ends the first pass: reads the roots, and spreads marks from them through the graph.

use super::holders::Holders;
use super::islands::Islands;
use super::links::{Links, keeps_loose};
use super::marks::{BLOCK_WORK, Mark, Marks};
use super::paths::{NameId, PathId};
use super::recount::Recount;
use super::roots::each_root_pointer;
use crate::survey::heap::failure::Result;
use crate::survey::heap::sweep::Sweeper;
use crate::survey::heap::terrain::Terrain;
use crate::survey::heap::terrain::source::Source;

/// The blocks are listed once more only if the variables leave over one in this many unreached.
const FEW_BLOCKS: usize = 16;

/// Also returns the loose pointers that lie in roots, or in blocks which have a holder, each with that path.
pub(super) fn mark<'a>(
    sweeper: Sweeper<'a>,
    links: &'a Links,
    terrain: &Terrain,
    names: &'a [NameId],
    are_samples: &[bool],
) -> Result<(Islands<'a>, Vec<(PathId, u64)>)> {
    let Sweeper { target, pulse, blocks, .. } = sweeper;
    let (mut marks, mut holders) =
        (Marks::new(blocks, links.graph(), names), Holders::new(target, blocks));
    let mut in_roots = Vec::new();
    let all_loose = |in_roots: &[(PathId, u64)], marks: &Marks<'_>| -> Vec<_> {
        let in_blocks =
            links.loose().iter().filter_map(|&(block, address)| match marks.of(block) {
                Mark::Reached(path) => Some((path, address)),
                Mark::Island(_) => None,
            });
        in_roots.iter().copied().chain(in_blocks).collect()
    };
    for rank in 0..Source::RANKS {
        pulse.begin("Following the pointers", blocks.len() as u64 * BLOCK_WORK)?;
        each_root_pointer(
            sweeper,
            terrain,
            |source, _| source.rank() == rank,
            |source, pointer| {
                if pointer.target.is_some() || keeps_loose(in_roots.len(), pointer.address, terrain)
                {
                    let holder = holders.of(source, pointer, &mut marks);
                    match pointer.target {
                        Some(block) => marks.reach(block, holder),
                        None => in_roots.push((holder, pointer.address)),
                    }
                }
            },
        )?;
        marks.spread(pulse)?;
        // A variable's structure may hang on a block that is newer than the table. A stale pointer on the stack
        // of the thread that fills that structure would then be taken for its holder.
        if rank == 0 && marks.unreached().count() > blocks.len() / FEW_BLOCKS {
            let loose = all_loose(&in_roots, &marks);
            if !loose.is_empty() {
                let (recount, _) = Recount::take(sweeper, are_samples)?;
                recount.follow(loose, sweeper, |block, path| marks.reach(block, path))?;
                marks.spread(pulse)?;
            }
        }
    }
    let loose = all_loose(&in_roots, &marks);
    Ok((Islands::form(marks, holders, pulse)?, loose))
}
