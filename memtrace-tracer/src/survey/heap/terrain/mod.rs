//! The memory around a heap: the roots, and the loaded files.

pub(super) mod modules;
pub(super) mod source;

use std::ops::Range;
use std::rc::Rc;

use self::modules::Modules;
use self::source::Source;
use crate::survey::census::ThreadCache;
use crate::survey::heap::sweep::pieces::Pointer;
use crate::survey::images::Image;
use crate::survey::lister::Found;
use crate::survey::owners::stacks::Stack;
use crate::survey::process::Layout;
use crate::target::{Region, Thread, page_bytes};

/// A function may keep variables this far below the stack pointer.
const RED_ZONE_BYTES: u64 = 128;
/// An area of up to this size that holds the first thread's descriptor is taken for that thread's own.
const MAX_THREAD_AREA_BYTES: u64 = 1 << 20;

pub(super) struct Terrain {
    modules: Modules,
    threads: Vec<Thread>,
    roots: Vec<(Source, Range<u64>)>,
    /// Addresses that the kernel keeps for the process, as in the registers of a thread that waits.
    held_words: Vec<(Source, u64)>,
    /// The memory of the areas among the roots, and that of the allocators' own pointers. Both lists ascend.
    areas: Vec<Range<u64>>,
    bookkeeping: Vec<Range<u64>>,
    caches: Vec<ThreadCache>,
    has_swap: bool,
}

fn is_among(ranges: &[Range<u64>], address: u64) -> bool {
    let before = &ranges[..ranges.partition_point(|range| range.start <= address)];
    before.last().is_some_and(|range| address < range.end)
}

fn source_of(thread: &Thread) -> Source {
    Source::Thread(thread.to_string().into())
}

impl Terrain {
    /// `is_shared_memory` tells the mappings of files that lie in memory.
    pub(super) fn new(
        layout: &Layout<'_>,
        modules: Modules,
        threads: Vec<Thread>,
        is_shared_memory: impl Fn(&Region) -> bool,
    ) -> Self {
        let (claims, (roots, areas, bookkeeping, caches)) = (layout.claims, Default::default());
        let registers =
            threads.iter().flat_map(|it| it.registers().map(|word| (source_of(it), word)));
        let (held_words, has_swap) =
            (registers.collect(), claims.regions().iter().any(|it| it.swapped > 0));
        let mut terrain =
            Self { modules, threads, roots, held_words, areas, bookkeeping, caches, has_swap };
        let images: Vec<Rc<Image>> = layout.images.iter().cloned().map(Rc::new).collect();
        // Only pages that a process has written can hold a pointer. A uprobe writes to pages of code.
        let may_point = |region @ Region { mapping, .. }: &&Region| {
            let is_code = mapping.is_executable && !mapping.is_writable;
            region.anonymous + region.hugetlb > 0 && !is_code
                || region.resident > 0 && mapping.is_writable && is_shared_memory(region)
        };
        for region in claims.regions().iter().filter(may_point) {
            for (piece, owner) in claims.pieces(region.range()) {
                if let Some(source) = Source::of(&piece, owner, region, layout.heaps, &images) {
                    terrain.areas.extend(matches!(source, Source::Area(_)).then(|| piece.clone()));
                    terrain.add_root(source, piece);
                }
            }
        }
        layout.stacks.iter().for_each(|stack| terrain.add_stack(stack));
        terrain
    }

    /// Takes in what a survey has found in the heaps beside blocks.
    pub(super) fn add_found(&mut self, found: Vec<Found>) {
        let unparsed = Source::Area("heap that is not readable as blocks".into());
        for found in found {
            match found {
                Found::Unparsed(range) => self.add_root(unparsed.clone(), range),
                Found::Bookkeeping(range) => self.bookkeeping.push(range),
                Found::Cache(cache) => self.caches.push(cache),
                Found::Block(_) => {}
            }
        }
        self.bookkeeping.sort_by_key(|range| range.start);
    }

    /// Takes in the words that the process has left with its epoll sets.
    pub(super) fn add_epoll_data(&mut self, words: Vec<u64>) {
        let source = Source::Area("an epoll set".into());
        self.held_words.extend(words.into_iter().map(|word| (source.clone(), word)));
    }

    /// The first thread's own variables lie apart from its stack.
    fn add_root(&mut self, source: Source, range: Range<u64>) {
        let is_small_area =
            matches!(source, Source::Area(_)) && range.end - range.start <= MAX_THREAD_AREA_BYTES;
        let owner = self.threads.first().filter(|it| is_small_area && it.has_descriptor_in(&range));
        let source = owner.map_or(source, source_of);
        // A damaged heap or stack can give a range that ends before it begins.
        self.roots.extend((!range.is_empty()).then_some((source, range)));
    }

    /// Leaves out the frames that have returned, whose stale pointers would hide what is lost.
    fn add_stack(&mut self, Stack { range, descriptor }: &Stack) {
        let threads = &self.threads;
        let waiting = threads
            .iter()
            .find_map(|it| Some((it, it.stack_pointer().filter(|sp| range.contains(sp))?)));
        let running = threads.iter().find(|it| descriptor.is_none() || it.has_descriptor_in(range));
        let (source, start) = match (waiting, running, *descriptor) {
            (Some((thread, sp)), ..) => (source_of(thread), sp.saturating_sub(RED_ZONE_BYTES)),
            (None, Some(thread), _) => (source_of(thread), 0),
            // libc keeps such a stack for reuse, and the descriptor at its top still holds a block or two.
            (None, None, Some(descriptor)) if threads.iter().all(Thread::has_descriptor) => {
                (Source::Thread("a thread that has ended".into()), descriptor)
            }
            (None, None, _) => (Source::Thread("a thread".into()), 0),
        };
        self.add_root(source, start.max(range.start)..range.end);
    }

    pub(super) fn modules(&self) -> &Modules {
        &self.modules
    }

    pub(super) fn roots(&self) -> &[(Source, Range<u64>)] {
        &self.roots
    }

    pub(super) fn held_words(&self) -> &[(Source, u64)] {
        &self.held_words
    }

    pub(super) fn caches(&self) -> &[ThreadCache] {
        &self.caches
    }

    /// Whether a pointer in the memory of `source` is one of an allocator's own.
    pub(super) fn is_allocators(&self, source: &Source, pointer: &Pointer) -> bool {
        // A record of jemalloc's is aligned to 64 bytes, and has its extent's address in its second word. Its
        // other tables have the addresses of slabs, which begin at a page.
        let is_extent = pointer.place % 64 == 8 || pointer.address.is_multiple_of(page_bytes());
        matches!(source, Source::Extents) && is_extent || is_among(&self.bookkeeping, pointer.place)
    }

    /// Whether `address` lies in memory that may be a heap, and whose blocks are not listed.
    pub(super) fn is_unlisted(&self, address: u64) -> bool {
        is_among(&self.areas, address)
    }

    pub(super) fn has_swap(&self) -> bool {
        self.has_swap
    }
}
