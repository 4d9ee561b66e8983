//! Reads the pointers that lead into the heap from outside, and names the holder of each.

use std::ops::Range;
use std::rc::Rc;

use foldhash::HashMap;
use memtrace_binary::Variables;

use super::blocks::{BlockId, Blocks};
use super::failure::Result;
use super::marks::Marks;
use super::paths::PathId;
use super::pulse::Pulse;
use super::scan::Target;
use super::sweep::{Pointer, sweep};
use super::terrain::{Source, Terrain};
use crate::survey::images::Image;
use crate::survey::pages::Pages;

/// Pointers without a symbol that lie at most this far apart may be one variable.
const MAX_GAP_BYTES: u64 = 64;

/// Calls `visit` for each pointer in the roots that `is_wanted` picks by their source and their size.
pub(super) fn each_root_pointer(
    terrain: &Terrain,
    tools @ (_, blocks, _): (&Pages, &Blocks, &Pulse<'_>),
    mut is_wanted: impl FnMut(&Source, u64) -> bool,
    mut visit: impl FnMut(&Source, Pointer),
) -> Result<()> {
    for (source, address) in terrain.held_words().iter().filter(|(it, _)| is_wanted(it, 0)) {
        let target = blocks.locate(*address).map(|hit| hit.block);
        target.inspect(|_| visit(source, Pointer { place: 0, address: *address, target }));
    }
    let wanted = terrain.roots().iter().filter(|(source, it)| is_wanted(source, it.end - it.start));
    sweep(tools, wanted.map(|(source, range)| (source, range.clone())), |piece| {
        // A heap that has no list is a root as a whole, but its sampled blocks are not.
        let is_in_block =
            |place| matches!(piece.tag, Source::Area(_)) && blocks.locate(place).is_some();
        let is_root =
            |it: &&Pointer| !terrain.is_allocators(piece.tag, it.place) && !is_in_block(it.place);
        piece.pointers.iter().filter(is_root).for_each(|&pointer| visit(piece.tag, pointer));
        Ok(())
    })
}

/// The variable that the last pointer lay in.
struct Last {
    /// A pointer in this range belongs to it too.
    places: Range<u64>,
    holder: PathId,
    /// For a variable without a symbol, the size that the block of such a pointer must have.
    size: Option<u64>,
}

#[derive(Default)]
pub(super) struct Holders {
    /// Only the symbols of one file are kept at a time. That is known by its first address.
    symbols: Option<(u64, Variables)>,
    variable: Option<Last>,
    /// The key is the address of the name, which the value keeps from being reused.
    named: HashMap<*const u8, (Rc<str>, PathId)>,
}

impl Holders {
    pub(super) fn of(
        &mut self,
        (source, pointer): (&Source, Pointer),
        (target, blocks): (&dyn Target, &Blocks),
        marks: &mut Marks<'_>,
    ) -> PathId {
        match source {
            Source::Variables(image) => {
                let size = pointer.target.map_or(0, |block: BlockId| blocks.size(block));
                self.variable(image, pointer.place, size, target, marks)
            }
            Source::Thread(name) | Source::Area(name) => {
                let new = || (Rc::clone(name), marks.holder(name));
                self.named.entry(name.as_ptr()).or_insert_with(new).1
            }
            Source::Extents => marks.holder("jemalloc's own tables"),
        }
    }

    /// Without a symbol, neighbouring pointers to blocks of one size are taken for one array or one container.
    fn variable(
        &mut self,
        image: &Image,
        place: u64,
        size: u64,
        target: &dyn Target,
        marks: &mut Marks<'_>,
    ) -> PathId {
        let last = self.variable.take().filter(|last| last.places.contains(&place));
        if let Some(Last { holder, size: None, .. }) = last {
            self.variable = last;
            return holder;
        }
        let key = image.mappings().first().map_or(0, |first| first.range.start.0);
        self.symbols.take_if(|(known, _)| *known != key);
        let (_, symbols) = self.symbols.get_or_insert_with(|| (key, target.variables(image)));
        let (holder, reach, size) = match (symbols.at(image.in_file(place)), last) {
            (Some((name, rest)), _) if image.is_program => (marks.holder(&name), rest, None),
            (Some((name, rest)), _) => {
                (marks.holder(&format!("{name} in {}", image.name)), rest, None)
            }
            (None, Some(last)) if size == 0 || last.size == Some(size) => {
                (last.holder, MAX_GAP_BYTES + 1, last.size)
            }
            (None, _) => {
                let name = format!("{}+{:#x}", image.name, image.in_file(place).0);
                (marks.holder(&name), MAX_GAP_BYTES + 1, Some(size))
            }
        };
        self.variable = Some(Last { places: place..place.saturating_add(reach), holder, size });
        holder
    }
}
