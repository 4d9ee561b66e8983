//! Runs every reader of a survey on memory that is the fuzzer's.
//!
//! No fuzzer would guess an allocator's tables, so the memory begins as a small, sound process with each
//! allocator in it. The fuzzer's bytes are edits to that.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use memtrace_binary::memory_file;
use memtrace_common::address::{Address, FileOffset};
use memtrace_profile::survey::{Kind, Part};

use super::amounts::{self, Measure};
use super::census::Search;
use super::claims::{Claims, Owner};
use super::fuel::Fuel;
use super::inventory::Inventory;
use super::owners::{python, stacks};
use super::pagemap::{PRESENT, Pagemap};
use super::pages::Pages;
use super::pointers::claim_reached;
use crate::model::Mapping;
use crate::target::{Region, page_bytes};

const MIB: u64 = 1 << 20;
const DATA: Range<u64> = MIB..6 * MIB;
const ANONYMOUS: Range<u64> = 16 * MIB..256 * MIB;

/// The words of a process that has glibc, jemalloc, gperftools, musl, a thread and a pool of CPython's.
fn sound_process() -> BTreeMap<u64, u64> {
    let mut words = BTreeMap::new();
    let mut put = |address: u64, values: &[u64]| {
        words.extend((address..).step_by(8).zip(values.iter().copied()))
    };

    let (main, heap, other) = (DATA.start + 0x1000, 16 * MIB, 64 * MIB);
    for (arena, first, next) in [(main, heap, other + 48), (other + 48, other + 0x8d0, main)] {
        let (top, end) = (first + 0x2040, first / MIB * MIB + 0x21000);
        put(arena + 16, &[first]);
        put(arena + 96, &[top]);
        put(arena + 96 + 2032, &[arena + 96 + 2016; 2]);
        put(arena + 96 + 2064, &[next, 0, 1, 0x21000, 0x21000]);
        put(first, &[0, 0x21, (first + 16) >> 12, 0, 0, 0x2001]);
        put(first + 0x2020, &[0x2000, 0x20, 0, 0, 0, (end - top) | 1]);
    }
    put(other, &[other + 48, 0, 0x21000]);
    put(20 * MIB, &[0, 0x3002]);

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
    put(ANONYMOUS.end - 0x900, &[ANONYMOUS.end - 0x900, stack, MIB]);
    put(52 * MIB + 32, &[0, (16_384 - 16) << 32 | 64]);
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

/// Each edit names a word of the sound process, a distance from that, and a value to store or to add.
fn survey(edits: &[u8]) -> Option<Inventory> {
    let mut words = sound_process();
    let places: Vec<u64> = words.keys().copied().collect();
    for &[place, distance, operation, value @ ..] in edits.as_chunks::<11>().0 {
        let address = places[usize::from(place) % places.len()]
            .wrapping_add_signed(8 * i64::from(distance as i8));
        let (word, value) = (words.entry(address).or_default(), u64::from_le_bytes(value));
        *word = match operation % 3 {
            0 => value,
            1 => word.wrapping_add_signed(value as i16 as i64),
            _ => places[value as usize % places.len()] - (value >> 32) % 4 * 8,
        };
    }
    let (memory, pagemap) = (memory_file().ok()?, memory_file().ok()?);
    memory.set_len(ANONYMOUS.end + MIB).ok()?;
    for (address, word) in words {
        memory.write_all_at(&word.to_ne_bytes(), address).ok()?;
        pagemap.write_all_at(&PRESENT.to_ne_bytes(), address / page_bytes() * 8).ok()?;
    }
    let pages = Pages::new(memory, Pagemap::new(pagemap, Fuel::new(20_000)));
    let regions = [region(DATA, 1, MIB), region(ANONYMOUS, 0, 8 * MIB)];
    let (mut claims, mut heaps) = (Claims::new(&regions), Vec::new());
    let stacks = stacks::claim(&pages, &mut claims, &[]);
    Search {
        pages: &pages,
        claims: &mut claims,
        heaps: &mut heaps,
        traced: &[],
        is_thorough: true,
    }
    .read_known(&[DATA], true);
    pages.fuel().refill();
    python::claim(&pages, &mut claims, None);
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

    proptest! {
        #[test]
        fn any_damage_gives_a_tree_that_adds_up(edits in prop::collection::vec(any::<u8>(), 0..200)) {
            run(&edits);
        }
    }
}
