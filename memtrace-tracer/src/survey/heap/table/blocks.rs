//! The table of a heap's blocks, which finds the block around any address. It takes four bytes for each.
//!
//! The address space is cut into zones, and a zone that has any block is cut into cells. A cell lists the
//! blocks that begin in it. Blocks are numbered in the order of their addresses.

use std::ops::Range;

use fixedbitset::FixedBitSet;

use super::huge;
use crate::survey::heap::failure::Result;

pub(in crate::survey) type BlockId = u32;
/// Blocks with one label have one size. At first each size has a label, and later each group has.
pub(in crate::survey) type Label = u32;

/// The graph and the marks keep a few bits of their own beside a block's number.
pub(in crate::survey) const MAX_BLOCKS: usize = 1 << 29;
const CELL_BYTES: u64 = 4096;
const ZONE_BYTES: u64 = 64 << 20;
/// The zones reach this far past each block, so that a pointer to where a heap grows next is still noticed.
const GROWTH_BYTES: u64 = 8 << 20;
const ZONE_CELLS: usize = (ZONE_BYTES / CELL_BYTES) as usize;
/// An entry has the word of its cell at which the block begins in this many bits, and its label above them.
const WORD_BITS: u32 = 9;

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(in crate::survey) struct Cell {
    /// The first block that begins in the cell or after it, and how many begin in it.
    first: BlockId,
    count: u16,
    /// So many of the cell's first words belong to the block before `first`.
    spill: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::survey) struct Hit {
    pub(in crate::survey) block: BlockId,
    /// Whether the address is that of the block's first word.
    pub(in crate::survey) is_start: bool,
}

pub(in crate::survey) struct Blocks {
    entries: Vec<u32>,
    sizes: Vec<u64>,
    cells: Vec<Cell>,
    /// The numbers of the zones that have cells, ascending.
    zones: Vec<u64>,
    /// For each zone from the first of those on: its place among them plus one, or else 0.
    places: Vec<u32>,
}

fn word_in_cell(address: u64) -> u32 {
    (address % CELL_BYTES / 8) as u32
}

fn word_of(entry: u32) -> u32 {
    entry & ((1 << WORD_BITS) - 1)
}

impl Blocks {
    /// `blocks` are the start and the label of each, ascending. One that overlaps the last is left out. `fits`
    /// is asked whether the index may take so many bytes.
    pub(in crate::survey) fn new(
        blocks: impl ExactSizeIterator<Item = (u64, Label)> + Clone,
        sizes: Vec<u64>,
        fits: impl Fn(u64) -> Result<()>,
    ) -> Result<Self> {
        let count = blocks.len();
        let apart = blocks.scan(0, |end, (start, label)| {
            let range = start..start + sizes[label as usize];
            Some((start >= *end).then(|| *end = range.end).map(|()| (range, label)))
        });
        let (apart, mut zones) = (apart.flatten(), Vec::<u64>::new());
        for (block, _) in apart.clone() {
            let first = zones.last().map_or(0, |last| last + 1).max(block.start / ZONE_BYTES);
            for zone in first..(block.end + GROWTH_BYTES).div_ceil(ZONE_BYTES) {
                zones.push(zone);
                fits((zones.len() * ZONE_CELLS * size_of::<Cell>()) as u64)?;
            }
        }
        let lowest = zones.first().copied().unwrap_or(0);
        let mut places = vec![0; zones.last().map_or(0, |last| last - lowest + 1) as usize];
        zones.iter().zip(1..).for_each(|(zone, place)| places[(zone - lowest) as usize] = place);
        let (mut entries, mut cells) = (huge::table(count), huge::table(zones.len() * ZONE_CELLS));
        cells.resize(zones.len() * ZONE_CELLS, Cell::default());
        for (block, label) in apart {
            let place = places[(block.start / ZONE_BYTES - lowest) as usize] as usize - 1;
            let index = place * ZONE_CELLS + (block.start % ZONE_BYTES / CELL_BYTES) as usize;
            let cell = &mut cells[index];
            cell.count += 1;
            entries.push(label << WORD_BITS | word_in_cell(block.start));
            cell.first = entries.len() as BlockId - u32::from(cell.count);
            // The zones that one block passes through have neighbouring places.
            let later = ((block.start + 1).next_multiple_of(CELL_BYTES)..block.end)
                .step_by(CELL_BYTES as usize);
            for (cell, start) in cells[index + 1..].iter_mut().zip(later) {
                let spill = ((block.end - start).min(CELL_BYTES) / 8) as u16;
                *cell = Cell { first: entries.len() as BlockId, count: 0, spill };
            }
        }
        Ok(Self { entries, sizes, cells, zones, places })
    }

    pub(in crate::survey) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(in crate::survey) fn index_bytes(&self) -> u64 {
        size_of_val(&*self.cells) as u64
    }

    #[inline]
    pub(in crate::survey) fn label(&self, block: BlockId) -> Label {
        self.entries[block as usize] >> WORD_BITS
    }

    #[inline]
    pub(in crate::survey) fn size(&self, block: BlockId) -> u64 {
        self.sizes[self.label(block) as usize]
    }

    /// Gives each block, in order, a new label. `sizes` has the size of each of those.
    pub(in crate::survey) fn relabel(
        &mut self,
        sizes: Vec<u64>,
        labels: impl Iterator<Item = Label>,
    ) {
        self.entries
            .iter_mut()
            .zip(labels)
            .for_each(|(it, label)| *it = label << WORD_BITS | word_of(*it));
        self.sizes = sizes;
    }

    /// The index of the cell of `address`, if any block lies in its zone.
    #[inline]
    pub(in crate::survey) fn cell_index(&self, address: u64) -> Option<usize> {
        let zone = (address / ZONE_BYTES).wrapping_sub(*self.zones.first()?);
        let place = self.places.get(zone as usize)?.checked_sub(1)? as usize;
        Some(place * ZONE_CELLS + (address % ZONE_BYTES / CELL_BYTES) as usize)
    }

    #[inline]
    pub(in crate::survey) fn cell(&self, index: usize) -> Cell {
        self.cells[index]
    }

    /// The indices of the cells in which any block lies that `is_wanted`.
    pub(in crate::survey) fn cells_of(&self, is_wanted: impl Fn(BlockId) -> bool) -> FixedBitSet {
        let mut found = FixedBitSet::with_capacity(self.cells.len());
        for (index, cell) in self.cells.iter().enumerate() {
            let mut blocks =
                cell.first - u32::from(cell.spill > 0)..cell.first + u32::from(cell.count);
            found.set(index, blocks.any(&is_wanted));
        }
        found
    }

    /// Reads what [`Self::find`] will need, so that the processor can fetch that for many addresses at once.
    #[inline]
    pub(in crate::survey) fn touch(&self, cell: Cell, address: u64) -> u32 {
        let likely = cell.first as usize + guess(cell, address);
        // The search looks at a neighbour on each side, which may lie in another cache line.
        let entry = |index: usize| self.entries.get(index).copied().unwrap_or(0);
        entry(likely.wrapping_sub(1)) ^ entry(likely + 1)
    }

    #[inline]
    pub(in crate::survey) fn find(&self, cell: Cell, address: u64) -> Option<Hit> {
        let word = word_in_cell(address);
        if word < cell.spill.into() {
            return Some(Hit { block: cell.first - 1, is_start: false });
        }
        let entries = &self.entries[cell.first as usize..][..cell.count.into()];
        let mut after = guess(cell, address);
        while entries.get(after).is_some_and(|&it| word_of(it) <= word) {
            after += 1;
        }
        let index = entries[..after].iter().rposition(|&it| word_of(it) <= word)?;
        let (block, offset) = (cell.first + index as u32, word - word_of(entries[index]));
        (u64::from(offset) * 8 < self.size(block)).then_some(Hit { block, is_start: offset == 0 })
    }

    #[inline]
    pub(in crate::survey) fn locate(&self, address: u64) -> Option<Hit> {
        self.find(self.cell(self.cell_index(address)?), address)
    }

    /// Each block with its addresses, in order.
    pub(in crate::survey) fn iter(&self) -> impl Iterator<Item = (BlockId, Range<u64>)> {
        let mut index = 0;
        (0..self.len() as BlockId).map(move |block| {
            while self.cells[index].first + u32::from(self.cells[index].count) <= block {
                index += 1;
            }
            let cell = self.zones[index / ZONE_CELLS] * ZONE_BYTES
                + (index % ZONE_CELLS) as u64 * CELL_BYTES;
            let start = cell + 8 * u64::from(word_of(self.entries[block as usize]));
            (block, start..start + self.size(block))
        })
    }
}

/// The place in its cell that the block at `address` would have, if all there had one size.
#[inline]
fn guess(cell: Cell, address: u64) -> usize {
    (word_in_cell(address) as usize * usize::from(cell.count)) >> WORD_BITS
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn every_word_of_a_block_and_no_other_leads_to_it(
            steps in prop::collection::vec((prop::sample::select(&[0, 8, 4096, 3 << 26]), 0..4_u32), 0..60),
        ) {
            let (sizes, mut next) = (vec![8, 24, 4096, 9000], ZONE_BYTES - 8192);
            let mut place = |&(gap, label): &(u64, Label)| {
                next += gap + sizes[label as usize];
                (next - sizes[label as usize]..next, label)
            };
            let expected: Vec<_> = steps.iter().map(&mut place).collect();
            let starts = expected.iter().map(|(block, label)| (block.start, *label));
            let blocks = Blocks::new(starts, sizes.clone(), |_| Ok(())).unwrap();
            prop_assert!(blocks.iter().map(|(_, it)| it).eq(expected.iter().map(|(it, _)| it.clone())));
            for address in expected.iter().flat_map(|(it, _)| [it.start - 1, it.start, it.start + 8, it.end - 1, it.end]) {
                let block = expected.iter().position(|(it, _)| it.contains(&address));
                let hit = block.map(|it| Hit { block: it as u32, is_start: address < expected[it].0.start + 8 });
                prop_assert_eq!(blocks.locate(address), hit);
            }
        }
    }
}
