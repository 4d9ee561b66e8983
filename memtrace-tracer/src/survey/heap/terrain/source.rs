//! Whose a root is. A *root* is memory outside the listed blocks, from which a pointer may lead to one.

use std::ops::Range;
use std::rc::Rc;

use memtrace_profile::survey::{Kind, Part};

use crate::survey::census::Heap;
use crate::survey::claims::Owner;
use crate::survey::images::Image;
use crate::target::Region;

#[derive(Clone)]
pub(in crate::survey) enum Source {
    Variables(Rc<Image>),
    Thread(Rc<str>),
    /// Any other memory, by its name in `memtrace explain`.
    Area(Rc<str>),
    /// jemalloc's own tables, which alone hold the caches that a program has made with `tcache.create`.
    Extents,
}

impl Source {
    pub(in crate::survey) const RANKS: u8 = 3;

    /// Marks spread from each rank in turn. So a block that a variable holds goes to that variable, though a
    /// thread is using it at the moment.
    pub(in crate::survey) fn rank(&self) -> u8 {
        match self {
            Self::Variables(_) => 0,
            Self::Thread(_) => 1,
            Self::Area(_) | Self::Extents => 2,
        }
    }

    /// The source of a `piece` of `region` that a survey has given this `owner`. `None` if that is no root.
    pub(in crate::survey) fn of(
        piece: &Range<u64>,
        owner: Option<&Owner>,
        region: &Region,
        heaps: &[Heap],
        images: &[Rc<Image>],
    ) -> Option<Self> {
        let area = |name: &str| Self::Area(name.into());
        let overlaps = |data: &Range<u64>| data.start < piece.end && piece.start < data.end;
        Some(match owner {
            // What lies between the blocks of these is free, and holds nothing.
            Some(&Owner::Heap(index)) if heaps[index].is_listed() => return None,
            Some(Owner::Alone(Kind::PythonArenas, _)) => return None,
            // Only a part of each stack counts, and the gate knows the addresses of the sampled blocks.
            Some(Owner::Alone(Kind::ThreadStacks, _)) => return None,
            Some(Owner::Alone(_, name)) if name == Part::GATE => return None,
            Some(&Owner::HeapTables(index)) if heaps[index].is_listed() => Self::Extents,
            Some(&(Owner::Heap(index) | Owner::HeapTables(index))) => {
                area(&heaps[index].part_name())
            }
            Some(Owner::Within(Kind::Files, _, name)) => {
                let image = images.iter().find(|image| image.data.iter().any(overlaps));
                image.map_or_else(|| area(name), |image| Self::Variables(Rc::clone(image)))
            }
            Some(Owner::Within(Kind::GoHeap, name, _)) => area(name),
            Some(Owner::Alone(_, name) | Owner::Within(_, _, name)) => area(name),
            Some(Owner::Shared(_)) | None if region.is_anonymous() => {
                area("memory that the program has mapped")
            }
            Some(Owner::Shared(_)) | None => area(&region.mapping.path.to_string_lossy()),
        })
    }
}
