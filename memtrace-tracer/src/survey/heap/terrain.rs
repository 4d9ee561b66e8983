//! The memory around a heap: the places from which pointers may lead into it, and the loaded files.

use std::ops::Range;
use std::path::Path;
use std::rc::Rc;

use memtrace_profile::survey::{Kind, Part};

use crate::survey::claims::Owner;
use crate::survey::images::Image;
use crate::survey::lister::Found;
use crate::survey::process::Layout;
use crate::target::{Region, Thread, page_bytes};

/// A function may keep variables this far below the stack pointer.
const RED_ZONE_BYTES: u64 = 128;
/// A mapping of up to this size that holds a thread's descriptor is taken for that thread's own.
const MAX_THREAD_AREA_BYTES: u64 = 1 << 20;

/// Whose a root is. Marks spread from each kind in turn, so a block that a variable holds goes to the variable,
/// though a thread is using it at the moment.
#[derive(Clone)]
pub(super) enum Source {
    Variables(Rc<Image>),
    Thread(Rc<str>),
    /// Any other memory, by its name in `memtrace explain`.
    Area(Rc<str>),
    /// jemalloc's own tables, whose records have the address of every large block and every slab.
    Extents,
}

impl Source {
    pub(super) const RANKS: u8 = 3;

    pub(super) fn rank(&self) -> u8 {
        match self {
            Self::Variables(_) => 0,
            Self::Thread(_) => 1,
            Self::Area(_) | Self::Extents => 2,
        }
    }
}

/// One mapping of a program or a library.
pub(super) struct Module {
    pub(super) range: Range<u64>,
    /// Whether the process cannot have changed it since it was loaded.
    pub(super) is_constant: bool,
    pub(super) image: Rc<Image>,
}

#[derive(Default)]
pub(super) struct Terrain {
    roots: Vec<(Source, Range<u64>)>,
    /// Addresses that the kernel keeps for the process, as in the registers of a thread that waits.
    held_words: Vec<(Source, u64)>,
    /// The memory of the heaps whose blocks are listed, that of the other areas, and that of the allocators' own
    /// pointers. Each list ascends.
    listed: Vec<Range<u64>>,
    areas: Vec<Range<u64>>,
    bookkeeping: Vec<Range<u64>>,
    modules: Vec<Module>,
    has_swap: bool,
}

fn is_among(ranges: &[Range<u64>], address: u64) -> bool {
    ranges[..ranges.partition_point(|it| it.start <= address)]
        .last()
        .is_some_and(|it| address < it.end)
}

impl Terrain {
    /// `is_shared_memory` tells the mappings of files that lie in memory. `epoll_data` are the words that the
    /// process has left with its epoll sets.
    pub(super) fn new(
        layout: &Layout<'_>,
        threads: &[Thread],
        epoll_data: &[u64],
        is_shared_memory: impl Fn(&Region) -> bool,
    ) -> Self {
        let (mut terrain, regions) = (Self::default(), layout.claims.regions());
        let images: Vec<Rc<Image>> = layout.images.iter().cloned().map(Rc::new).collect();
        for region in regions {
            // Only pages that the process has written can hold a pointer. A uprobe writes to pages of code.
            let is_code = region.mapping.is_executable && !region.mapping.is_writable;
            let is_written = region.anonymous + region.hugetlb > 0 && !is_code;
            let may_point = is_written || region.mapping.is_writable && is_shared_memory(region);
            for (piece, owner) in layout.claims.pieces(region.range()) {
                match role(&piece, owner, region, layout, &images) {
                    Role::Listed => terrain.listed.push(piece),
                    Role::Root(source) if may_point && region.resident + region.hugetlb > 0 => {
                        terrain
                            .areas
                            .extend(matches!(source, Source::Area(_)).then(|| piece.clone()));
                        terrain.add_root(source, piece, threads);
                    }
                    Role::Root(_) | Role::Neither => {}
                }
            }
        }
        for stack in layout.stacks {
            let is_first = layout
                .claims
                .region_at(stack.start)
                .is_some_and(|it| it.mapping.path == Path::new("[stack]"));
            terrain.add_stack(stack.clone(), threads, threads.first().filter(|_| is_first));
        }
        for thread in threads {
            let source = Source::Thread(thread.to_string().into());
            terrain.held_words.extend(thread.registers().map(|word| (source.clone(), word)));
        }
        let epoll = Source::Area("an epoll set".into());
        terrain.held_words.extend(epoll_data.iter().map(|&word| (epoll.clone(), word)));
        for image in images {
            terrain.modules.extend(image.mappings().iter().map(|mapping| Module {
                range: mapping.range.start.0..mapping.range.end.0,
                is_constant: !mapping.is_writable,
                image: Rc::clone(&image),
            }));
        }
        Self { has_swap: regions.iter().any(|region| region.swapped > 0), ..terrain }
    }

    /// Takes in what a survey has found in the heaps beside blocks.
    pub(super) fn add_found(&mut self, found: impl IntoIterator<Item = Found>, threads: &[Thread]) {
        let unparsed = Source::Area("heap that is not readable as blocks".into());
        for found in found {
            match found {
                Found::Unparsed(range) => self.add_root(unparsed.clone(), range, threads),
                Found::Bookkeeping(range) => self.bookkeeping.push(range),
                Found::Block(_) => {}
            }
        }
        self.bookkeeping.sort_by_key(|range| range.start);
    }

    /// The first thread's own variables lie apart from its stack.
    fn add_root(&mut self, source: Source, range: Range<u64>, threads: &[Thread]) {
        let is_area =
            matches!(source, Source::Area(_)) && range.end - range.start <= MAX_THREAD_AREA_BYTES;
        let owner = threads.first().filter(|first| is_area && first.has_descriptor_in(&range));
        self.roots.push((owner.map_or(source, |it| Source::Thread(it.to_string().into())), range));
    }

    /// Leaves out the frames that have returned, whose stale pointers would hide what is lost. The `first`
    /// thread's stack holds no descriptor by which it could be told.
    fn add_stack(&mut self, stack: Range<u64>, threads: &[Thread], first: Option<&Thread>) {
        let waiting = threads
            .iter()
            .find_map(|it| Some((it, it.stack_pointer().filter(|sp| stack.contains(sp))?)));
        let running = first.or_else(|| threads.iter().find(|it| it.has_descriptor_in(&stack)));
        let (name, start) = match (waiting, running) {
            (Some((thread, sp)), _) => (thread.to_string(), sp.saturating_sub(RED_ZONE_BYTES)),
            (None, Some(thread)) => (thread.to_string(), 0),
            (None, None) if threads.iter().all(Thread::has_descriptor) => {
                ("a thread that has ended".to_owned(), stack.end.saturating_sub(page_bytes()))
            }
            (None, None) => ("a thread".to_owned(), 0),
        };
        self.roots.push((Source::Thread(name.into()), start.max(stack.start)..stack.end));
    }

    pub(super) fn roots(&self) -> &[(Source, Range<u64>)] {
        &self.roots
    }

    pub(super) fn held_words(&self) -> &[(Source, u64)] {
        &self.held_words
    }

    /// Whether a pointer at `place`, which is in the memory of `source`, is one of an allocator's own.
    pub(super) fn is_allocators(&self, source: &Source, place: u64) -> bool {
        // A record of jemalloc's is aligned to 64 bytes, and has its extent's address in its second word.
        matches!(source, Source::Extents) && place % 64 == 8 || is_among(&self.bookkeeping, place)
    }

    pub(super) fn is_listed(&self, address: u64) -> bool {
        is_among(&self.listed, address)
    }

    /// Whether `address` lies in memory that may be a heap, and whose blocks are not listed.
    pub(super) fn is_unlisted(&self, address: u64) -> bool {
        is_among(&self.areas, address)
    }

    #[inline]
    pub(super) fn module_at(&self, address: u64) -> Option<&Module> {
        let all = self.modules.first()?.range.start..self.modules.last()?.range.end;
        all.contains(&address).then_some(())?;
        let index = self.modules.partition_point(|module| module.range.end <= address);
        self.modules.get(index).filter(|module| module.range.contains(&address))
    }

    pub(super) fn has_python(&self) -> bool {
        self.modules.iter().any(|module| module.image.may_be_python())
    }

    pub(super) fn has_swap(&self) -> bool {
        self.has_swap
    }
}

enum Role {
    /// It is a heap whose blocks are listed. Its free memory holds nothing.
    Listed,
    Root(Source),
    /// It is a stack, which is added apart, or it is memtrace's gate, which knows the sampled blocks.
    Neither,
}

fn role(
    piece: &Range<u64>,
    owner: Option<&Owner>,
    region: &Region,
    layout: &Layout<'_>,
    images: &[Rc<Image>],
) -> Role {
    let area = |name: &str| Role::Root(Source::Area(name.into()));
    let overlaps = |data: &Range<u64>| data.start < piece.end && piece.start < data.end;
    match owner {
        Some(&Owner::Heap(index)) if layout.heaps[index].is_listed() => Role::Listed,
        Some(&Owner::HeapTables(index)) if layout.heaps[index].is_listed() => {
            Role::Root(Source::Extents)
        }
        Some(&(Owner::Heap(index) | Owner::HeapTables(index))) => {
            area(&layout.heaps[index].part_name())
        }
        Some(Owner::Alone(Kind::PythonArenas, _)) => Role::Listed,
        Some(Owner::Alone(Kind::ThreadStacks, _)) => Role::Neither,
        Some(Owner::Alone(_, name)) if name == Part::GATE => Role::Neither,
        Some(Owner::Within(Kind::Files, _, name)) => {
            match images.iter().find(|it| it.data.iter().any(overlaps)) {
                Some(image) => Role::Root(Source::Variables(Rc::clone(image))),
                None => area(name),
            }
        }
        Some(Owner::Within(Kind::GoHeap, name, _)) => area(name),
        Some(Owner::Alone(_, name) | Owner::Within(_, _, name)) => area(name),
        Some(Owner::Shared(_)) | None if region.is_anonymous() => {
            area("memory that the program has mapped")
        }
        Some(Owner::Shared(_)) | None => area(&region.mapping.path.to_string_lossy()),
    }
}
