//! Runs every reader of a survey on memory that is the fuzzer's.
//!
//! No fuzzer would guess an allocator's tables, so the memory begins as a small, sound process with each
//! allocator in it. The fuzzer's bytes are edits to that.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use memtrace_binary::memory_file;
use memtrace_common::address::{Address, FileOffset};
use memtrace_profile::survey::{Kind, Part};

use super::amounts::{self, Measure};
use super::census::{Heap, Search};
use super::claims::{Claims, Owner};
use super::fuel::Fuel;
use super::inventory::Inventory;
use super::lister::Lister;
use super::owners::{python, stacks};
use super::pagemap::{PRESENT, Pagemap};
use super::pages::Pages;
use super::pointers::claim_reached;
use crate::model::Mapping;
use crate::target::{Region, page_bytes};

const MIB: u64 = 1 << 20;
const DATA: Range<u64> = MIB..6 * MIB;
const ANONYMOUS: Range<u64> = 16 * MIB..256 * MIB;
const DESCRIPTOR: u64 = ANONYMOUS.end - 0x900;
pub(super) const EDIT_BYTES: usize = 11;

/// The words of a process that has glibc, jemalloc, gperftools, musl, a thread and a pool of CPython's.
fn sound_process() -> BTreeMap<u64, u64> {
    let mut words = BTreeMap::new();
    let mut put = |address: u64, values: &[u64]| {
        words.extend((address..).step_by(8).zip(values.iter().copied()))
    };

    let (main, heap, other) = (DATA.start + 0x1000, 16 * MIB, 64 * MIB);
    for (arena, first, next) in [(main, heap, other + 48), (other + 48, other + 0x8d0, main)] {
        let (top, end) = (first + 0x2040, first / MIB * MIB + 0x30000);
        put(arena + 16, &[first]);
        put(arena + 96, &[top]);
        put(arena + 96 + 2032, &[arena + 96 + 2016; 2]);
        put(arena + 96 + 2064, &[next, 0, 1, 0x30000, 0x30000]);
        put(first, &[0, 0x21, (first + 16) >> 12, 0, 0, 0x2001]);
        put(first + 0x2020, &[0x2000, 0x20, 0, 0, 0, (end - top) | 1]);
    }
    put(other, &[other + 48, 0, 0x30000]);
    put(20 * MIB, &[0, 0x1_0002]);

    let (base, slab) = (24 * MIB, 32 * MIB);
    put(DATA.start + MIB, &[base + 0x1000]);
    put(base, &[4 * MIB, 0, 0, base + 3 * MIB]);
    put(base + 0x1000 + slab / 4096 * 8, &[1 << 48 | (base + 0x80) | 1]);
    put(base + 0x80, &[5 << 28 | 1 << 20 | 1 << 12, slab, 4096]);

    let (leaf, span) = (40 * MIB, 44 * MIB);
    put(DATA.start + 3 * MIB + 0x1000, &[leaf]);
    put(DATA.start + 0x3000, &[8 << 32, 32 << 32 | 16]);
    put(leaf + span / 8192 * 8, &[leaf + 3 * MIB]);
    put(leaf + 3 * MIB, &[span / 8192, 1, 0, 0, 0, 2 << 16 | 3]);

    let area = 48 * MIB;
    put(DATA.start + 0x4000, &[0x5ec2e7, 0, 0, 0, 0, 0, 0, area]);
    put(area, &[0x5ec2e7, 0, 101, 0, 0, area + MIB, 1, 1 << 12 | 16 << 6 | 6]);

    let stack = ANONYMOUS.end - MIB;
    put(DESCRIPTOR, &[DESCRIPTOR, stack, MIB]);
    let pool = 52 * MIB;
    put(pool, &[1, pool + 64, 0, 0, 0, (16_384 - 16) << 32 | 80]);

    // The slab has a C++ object, which holds an object in the pool, and the stack has the bins of a cache.
    let (vtable, class) = (DATA.start + 0x5010, DATA.start + 0x6000);
    put(
        vtable - 16,
        &[0, vtable + 8, 0, vtable, vtable + 24, u64::from_le_bytes(*b"3Job\0\0\0\0")],
    );
    put(class, &[1, class, 0, class + 32, u64::from_le_bytes(*b"type\0\0\0\0")]);
    put(class + 168, &[1 << 31]);
    put(pool + 48, &[1, class]);
    put(slab, &[vtable, pool + 48, slab + 32, 0, slab + 16]);
    put(DATA.start + 0x7000, &[slab]);
    for (bin, full) in (0..8).map(|index| (DESCRIPTOR - 0x200 + 24 * index, 0x108 + 16 * index)) {
        put(bin, &[slab + full + 8, 0, (full + 16) << 32 | full << 16]);
    }
    words
}

fn region(range: Range<u64>, inode: u64, resident: u64) -> Region {
    let mapping = Mapping {
        range: Address(range.start)..Address(range.end),
        is_accessible: true,
        is_executable: false,
        is_writable: true,
        offset: FileOffset(0),
        inode,
        path: Default::default(),
    };
    Region {
        mapping,
        device: 0,
        resident,
        anonymous: resident,
        proportional: resident / 2,
        swapped: 0,
        huge: 0,
        hugetlb: 0,
    }
}

pub(super) fn regions() -> [Region; 2] {
    [region(DATA, 1, MIB), region(ANONYMOUS, 0, 8 * MIB)]
}

pub(super) struct Memory {
    words: File,
    pagemap: File,
    /// The addresses of the sound process's words.
    places: Vec<u64>,
}

impl Memory {
    pub(super) fn sound() -> io::Result<Self> {
        let sound = sound_process();
        let memory = Self {
            words: memory_file()?,
            pagemap: memory_file()?,
            places: sound.keys().copied().collect(),
        };
        memory.words.set_len(ANONYMOUS.end + MIB)?;
        sound.into_iter().try_for_each(|(address, word)| memory.store(address, word))?;
        Ok(memory)
    }

    fn store(&self, address: u64, word: u64) -> io::Result<()> {
        self.words.write_all_at(&word.to_ne_bytes(), address)?;
        self.pagemap.write_all_at(&PRESENT.to_ne_bytes(), address / page_bytes() * 8)
    }

    /// Each edit names a word of the sound process, a distance from that, and a value to store or to add.
    pub(super) fn edit(&self, edits: &[u8]) -> io::Result<()> {
        let place_of = |number: usize| self.places[number % self.places.len()];
        for &[place, distance, operation, value @ ..] in edits.as_chunks::<EDIT_BYTES>().0 {
            let address = place_of(place.into()).wrapping_add_signed(8 * i64::from(distance as i8));
            let (mut old, value) = ([0; 8], u64::from_le_bytes(value));
            self.words.read_exact_at(&mut old, address)?;
            let word = match operation % 3 {
                0 => value,
                1 => u64::from_ne_bytes(old).wrapping_add_signed(value as i16 as i64),
                _ => place_of(value as usize) - (value >> 32) % 4 * 8,
            };
            self.store(address, word)?;
        }
        Ok(())
    }

    pub(super) fn pages(&self) -> io::Result<Pages> {
        let map = Pagemap::new(self.pagemap.try_clone()?, Fuel::new(20_000));
        Ok(Pages::new(self.words.try_clone()?, map))
    }
}

/// Returns the heaps and the stacks that it finds.
pub(super) fn claim_all(
    pages: &Pages,
    claims: &mut Claims<'_>,
    lister: Option<Lister<'_>>,
) -> (Vec<Heap>, Vec<stacks::Stack>) {
    let (mut heaps, stacks) = (Vec::new(), stacks::claim(pages, claims, &[]));
    let descriptors = &[DESCRIPTOR];
    Search {
        pages,
        claims,
        heaps: &mut heaps,
        traced: &[],
        is_thorough: true,
        descriptors,
        lister,
    }
    .read_known(&[DATA], true);
    pages.fuel().refill();
    python::claim(pages, claims, lister);
    (heaps, stacks)
}

fn survey(edits: &[u8]) -> Option<Inventory> {
    let (memory, regions) = (Memory::sound().ok()?, regions());
    memory.edit(edits).ok()?;
    let (pages, mut claims) = (memory.pages().ok()?, Claims::new(&regions));
    let (heaps, stacks) = claim_all(&pages, &mut claims, None);
    let stacks = (stacks.len() as u64, 0);
    claim_reached(&pages, &mut claims, &[DATA], 2, &Owner::alone(Kind::Mapped, ""));
    let amounts = amounts::by_owner(&claims, pages.map(), None, |_| {
        (Owner::alone(Kind::Unexplained, ""), false)
    });
    let (root, files, pools, notices) = Default::default();
    let inventory = Inventory {
        root,
        amounts,
        heaps,
        files,
        stacks,
        has_jvm: false,
        pools,
        traced_bytes: None,
        notices,
    };
    for (measure, total) in [(Measure::Resident, 9 * MIB), (Measure::Charged, 9 * MIB / 2)] {
        let tree = inventory.tree(measure);
        let sum = |part: &Part| part.parts.iter().map(|part| part.bytes).sum::<u64>();
        assert!(
            tree.bytes == total && tree.all().all(|it| it.parts.is_empty() || it.bytes == sum(it))
        );
    }
    Some(inventory)
}

pub(crate) fn run(edits: &[u8]) {
    survey(edits).expect("there is memory");
    super::heap::fuzz::run(edits);
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_sound_process_reaches_every_reader() {
        let inventory = survey(&[]).unwrap();
        let censused = inventory.heaps.iter().filter(|heap| matches!(heap.census, Some(Ok(_))));
        assert_eq!(
            censused.map(|heap| heap.allocator).collect::<Vec<_>>(),
            ["jemalloc", "tcmalloc", "musl", "glibc"]
        );
        assert!(
            inventory.stacks.0 == 1
                && inventory.tree(Measure::Resident).part(Kind::PythonArenas).is_some()
        );
    }

    #[test]
    fn a_stack_may_end_before_its_descriptor() {
        let size = sound_process().keys().position(|&place| place == DESCRIPTOR + 16).unwrap();
        run(&[&[u8::try_from(size).unwrap(), 0, 1][..], &(-0xa00_i64).to_le_bytes()].concat());
    }

    proptest! {
        #[test]
        fn any_damage_gives_a_tree_and_a_scan_that_add_up(edits in prop::collection::vec(any::<u8>(), 0..200)) {
            run(&edits);
        }
    }
}
