//! Finds each allocator's heap in a process, and counts what is in use and what is free.
//!
//! No reader needs a symbol. Each finds its allocator's root by its shape, and checks what it finds. The
//! process runs on meanwhile and may hold anything, so a layout that fails its checks is reported as
//! unknown, and never guessed at.

mod glibc;
mod gperftools;
mod jemalloc;
mod musl;
mod others;
mod radix;
mod tally;

use std::ops::Range;

pub(super) use self::jemalloc::ThreadCache;
pub(super) use self::tally::Census;
use super::claims::{Claims, Owner};
use super::images::Image;
use super::lister::Lister;
use super::pages::Pages;
use crate::model::TracedMapping;

/// One allocator's memory. Its addresses are claimed for [`Owner::Heap`] with its index in the list of heaps.
pub(super) struct Heap {
    pub(super) allocator: &'static str,
    pub(super) arenas: Option<u64>,
    /// This is `None` if no census was asked for, and has the reason if none could be taken.
    pub(super) census: Option<Result<Census, &'static str>>,
}

/// What every reader works with.
pub(super) struct Search<'a, 'r> {
    pub(super) pages: &'a Pages,
    pub(super) claims: &'a mut Claims<'r>,
    pub(super) heaps: &'a mut Vec<Heap>,
    /// The mappings that a trace of the process has seen, in the order of their addresses.
    pub(super) traced: &'a [TracedMapping],
    /// Whether to visit every block, where that takes more than finding the heap does.
    pub(super) is_thorough: bool,
    /// An address in the descriptor of each thread, beside which lie its thread-local variables.
    pub(super) descriptors: &'a [u64],
    /// This is told of each block of glibc and of jemalloc.
    pub(super) lister: Option<Lister<'a>>,
}

impl Heap {
    pub(super) fn part_name(&self) -> String {
        format!("malloc ({})", self.allocator)
    }

    /// Whether a [`Lister`] is told of all its blocks.
    pub(super) fn is_listed(&self) -> bool {
        [glibc::NAME, jemalloc::NAME].contains(&self.allocator)
            && matches!(self.census, Some(Ok(_)))
    }
}

const ENDLESS: &str = "its tables lead on without end";

impl Search<'_, '_> {
    /// The owner of the memory of the heap that will be added next, and that of its tables.
    fn next_owners(&self) -> (Owner, Owner) {
        (Owner::Heap(self.heaps.len()), Owner::HeapTables(self.heaps.len()))
    }

    fn add(&mut self, mut heap: Heap) {
        if self.pages.fuel().is_spent() {
            heap.census = Some(Err(ENDLESS));
        }
        self.heaps.push(heap);
    }

    /// Looks for each allocator that has a census in the variables at `data`.
    pub(super) fn read_known(&mut self, data: &[Range<u64>], may_be_libc: bool) {
        for range in data {
            jemalloc::read(self, range.clone());
            gperftools::read(self, range.clone());
            if may_be_libc {
                musl::read(self, range.clone());
                glibc::read(self, range.clone());
            }
        }
    }

    /// Finds the heaps of the allocators that have a census.
    pub(super) fn find_known(&mut self, images: &[Image]) {
        let is_libc = |image: &Image| {
            ["libc.", "libc-", "ld-musl-"].iter().any(|start| image.name.starts_with(start))
        };
        let is_static = !images.iter().any(is_libc);
        // libc comes last, since its large blocks are looked for in whatever memory is left.
        let (libcs, others): (Vec<_>, Vec<_>) =
            images.iter().partition(|image| is_libc(image) || is_static && image.is_program);
        others.into_iter().for_each(|image| self.read_known(&image.data, false));
        for libc in libcs {
            let found = self.heaps.len();
            self.read_known(&libc.data, true);
            let is_swapped = |data: &Range<u64>| self.pages.map().count(data.clone()).swapped > 0;
            // Without its tables, all that is known of libc's heap is that it begins with the `brk` heap.
            if self.heaps.len() == found && libc.data.iter().any(is_swapped) {
                self.claims.claim(self.claims.program_break(), &self.next_owners().0);
                self.add(Heap {
                    allocator: "libc",
                    arenas: None,
                    census: Some(Err("its tables are in swap")),
                });
            }
        }
    }

    /// Finds the memory of any other allocator. The evidence is weaker, so this comes after other owners.
    pub(super) fn find_others(&mut self, images: &[Image]) {
        images.iter().for_each(|image| others::read(self, image, images));
    }
}
