//! Names the holder of a pointer that leads into the heap from outside.

use std::ops::Range;
use std::rc::Rc;

use memtrace_binary::Variables;

use super::marks::Marks;
use super::paths::PathId;
use crate::survey::heap::scan::Target;
use crate::survey::heap::sweep::pieces::Pointer;
use crate::survey::heap::table::blocks::Blocks;
use crate::survey::heap::terrain::source::Source;
use crate::survey::images::Image;

/// Pointers without a symbol that lie less than this far apart may be one variable.
const GAP_BYTES: u64 = 72;

/// The variable that the last pointer lay in.
struct Variable {
    /// The next pointer may belong to it too, if it lies here.
    places: Range<u64>,
    holder: PathId,
    /// For a variable without a symbol, the size that the block of such a pointer must have.
    size: Option<u64>,
}

pub(super) struct Holders<'a> {
    target: &'a dyn Target,
    blocks: &'a Blocks,
    /// The symbols of the file that was needed last, which is known by its first address.
    symbols: Option<(u64, Variables)>,
    variable: Option<Variable>,
    /// The last holder that was no variable.
    other: Option<(Rc<str>, PathId)>,
}

impl<'a> Holders<'a> {
    pub(super) fn new(target: &'a dyn Target, blocks: &'a Blocks) -> Self {
        Self { target, blocks, symbols: None, variable: None, other: None }
    }

    pub(super) fn of(
        &mut self,
        source: &Source,
        pointer: Pointer,
        marks: &mut Marks<'_>,
    ) -> PathId {
        match source {
            Source::Variables(image) => {
                let last = self.variable.take().filter(|last| last.places.contains(&pointer.place));
                let variable = match last {
                    Some(named @ Variable { size: None, .. }) => named,
                    last => self.look_up(image, pointer, last, marks),
                };
                self.variable.insert(variable).holder
            }
            Source::Thread(name) | Source::Area(name) => {
                self.other.take_if(|(last, _)| !Rc::ptr_eq(last, name));
                self.other.get_or_insert_with(|| (Rc::clone(name), marks.holder(name))).1
            }
            Source::Extents => marks.holder("jemalloc's own tables"),
        }
    }

    /// Without a symbol, neighbouring pointers to blocks of one size are taken for one array or one container.
    fn look_up(
        &mut self,
        image: &Image,
        Pointer { place, target, .. }: Pointer,
        neighbour: Option<Variable>,
        marks: &mut Marks<'_>,
    ) -> Variable {
        let key = image.mappings().first().map_or(0, |first| first.range.start.0);
        self.symbols.take_if(|(known, _)| *known != key);
        let (_, symbols) = self.symbols.get_or_insert_with(|| (key, self.target.variables(image)));
        let size = target.map_or(0, |block| self.blocks.size(block));
        let (holder, bytes, size) = match (symbols.at(image.in_file(place)), neighbour) {
            (Some((name, rest)), _) if image.is_program => (marks.holder(&name), rest, None),
            (Some((name, rest)), _) => {
                (marks.holder(&format!("{name} in {}", image.name)), rest, None)
            }
            (None, Some(last)) if size == 0 || last.size == Some(size) => {
                (last.holder, GAP_BYTES, last.size)
            }
            (None, _) => {
                let name = format!("{}+{:#x}", image.name, image.in_file(place).0);
                (marks.holder(&name), GAP_BYTES, Some(size))
            }
        };
        Variable { places: place..place.saturating_add(bytes), holder, size }
    }
}
