//! The source line of each address in one unit.

use std::num::NonZeroU64;
use std::ops::Range;
use std::path::PathBuf;

use gimli::UnitRef;

use super::ranges::RangeIndex;
use super::sections::Bytes;
use super::text;
use super::units::Unit;

/// A place in the source. The file is an index into the unit's table of files.
#[derive(Clone, Copy)]
pub(super) struct Position {
    file: u32,
    line: u32,
}

impl Position {
    pub(super) fn new(file: u64, line: u64) -> Self {
        Self { file: file as u32, line: line as u32 }
    }

    /// DWARF has the line 0 for code that belongs to no one line.
    pub(super) fn line(self) -> Option<u32> {
        Some(self.line).filter(|&line| line != 0)
    }

    pub(super) fn path(self, unit: UnitRef<'_, Bytes>) -> Option<String> {
        let header = unit.line_program.as_ref()?.header();
        let file = header.file(self.file.into())?;
        let mut path = PathBuf::from(unit.comp_dir.as_ref().map(text).unwrap_or_default());
        // The directory 0 is the one in which the compiler ran.
        let directory = file.directory(header).filter(|_| file.directory_index() != 0);
        for part in directory.into_iter().chain([file.path_name()]) {
            path.push(text(&unit.attr_string(part).ok()?));
        }
        path.into_os_string().into_string().ok()
    }
}

pub(super) struct Lines {
    /// Each position holds from its address until the next row of its sequence.
    rows: Vec<(u64, Position)>,
    /// The rows of each sequence, which is a run of code at ascending addresses.
    sequences: RangeIndex<Range<usize>>,
}

impl Lines {
    /// Damage ends the table early. What came before it is still good.
    pub(super) fn parse(unit: &Unit) -> Self {
        let (mut rows, mut sequences) = (Vec::<(u64, Position)>::new(), Vec::new());
        let mut program = unit.line_program.clone().map(|program| program.rows());
        let mut first = 0;
        while let Some(Ok(Some((_, row)))) = program.as_mut().map(|program| program.next_row()) {
            let address = row.address();
            if row.end_sequence() {
                let range = rows.get(first).map(|&(begin, _)| gimli::Range { begin, end: address });
                sequences.extend(range.map(|range| (range, first..rows.len())));
                first = rows.len();
                continue;
            }
            // Of several rows at one address, the last describes the instruction.
            if rows[first..].last().is_some_and(|last| last.0 == address) {
                rows.pop();
            }
            let line = row.line().map_or(0, NonZeroU64::get);
            rows.push((address, Position::new(row.file_index(), line)));
        }
        rows.shrink_to_fit();
        Self { rows, sequences: sequences.into_iter().collect() }
    }

    pub(super) fn at(&self, address: u64) -> Option<Position> {
        let rows = &self.rows[self.sequences.containing(address).next()?.clone()];
        Some(rows[..rows.partition_point(|row| row.0 <= address)].last()?.1)
    }
}
