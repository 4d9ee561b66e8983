//! Reads the pointers that lead into the heap from outside.

use crate::survey::heap::failure::Result;
use crate::survey::heap::sweep::Sweeper;
use crate::survey::heap::sweep::pieces::Pointer;
use crate::survey::heap::terrain::Terrain;
use crate::survey::heap::terrain::source::Source;

/// Calls `visit` for each pointer in the roots that `is_wanted` picks by their source and their size.
pub(super) fn each_root_pointer(
    sweeper: Sweeper<'_>,
    terrain: &Terrain,
    mut is_wanted: impl FnMut(&Source, u64) -> bool,
    mut visit: impl FnMut(&Source, Pointer),
) -> Result<()> {
    let blocks = sweeper.blocks;
    let wanted = terrain.roots().iter().filter(|(source, it)| is_wanted(source, it.end - it.start));
    sweeper.sweep(wanted.map(|(source, range)| (source, range.clone())), |piece| {
        // A heap that has no list is a root as a whole, but its sampled blocks are not.
        let is_in_block =
            |place| matches!(piece.tag, Source::Area(_)) && blocks.locate(place).is_some();
        let is_root =
            |it: &&Pointer| !terrain.is_allocators(piece.tag, it) && !is_in_block(it.place);
        piece.pointers.iter().filter(is_root).for_each(|&pointer| visit(piece.tag, pointer));
        Ok(())
    })?;
    for &(ref source, address) in terrain.held_words() {
        if let Some(hit) = blocks.locate(address).filter(|_| is_wanted(source, 0)) {
            visit(source, Pointer { place: 0, address, target: Some(hit.block) });
        }
    }
    Ok(())
}
