//! From an address to the functions and source lines that DWARF gives for it.
//!
//! gimli does the parsing, and this module decides what is parsed and kept. blazesym reads no `.dwo`
//! files, and opens linked files by itself, outside the target's root. addr2line parses the tables
//! at the head of every unit at once, which takes more memory than the inflated file does.

mod functions;
mod lines;
mod ranges;
mod sections;
mod split;
#[cfg(test)]
mod tests;
mod units;

use std::collections::HashMap;
use std::path::PathBuf;
use std::rc::Rc;

use memtrace_profile::record::Function;

use self::functions::{Call, Functions};
use self::lines::{Lines, Position};
use self::ranges::RangeIndex;
pub(crate) use self::sections::bytes_to_open;
use self::sections::{Bytes, Sections};
use self::split::SplitUnits;
use self::units::{Unit, Units};
use crate::debug_search::Places;
use crate::file::MappedFile;

/// Why a look-up could not read all that the DWARF has to say.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Shortfall {
    /// A part of the DWARF is in the file at this path, which was not found.
    Missing(PathBuf),
    /// A `.dwo` file takes this many bytes of memory, which is more than was allowed.
    NoRoom(u64),
}

/// What has been parsed of one unit.
struct Tables {
    /// The unit in the main file. It has the source lines even if the rest is split off.
    unit: Rc<Unit>,
    lines: Lines,
    /// The error is the path of a `.dwo` file that was not found.
    functions: Result<Functions, PathBuf>,
}

pub(crate) struct DwarfReader {
    units: Rc<Units>,
    /// The offset of the unit that describes each range of code.
    by_address: RangeIndex<usize>,
    split: SplitUnits,
    /// The key is a unit's offset.
    tables: HashMap<usize, Tables>,
}

impl DwarfReader {
    /// `supplement` is the file into which dwz has moved shared entries, and `package` the `.dwp` file.
    pub(crate) fn open(
        file: MappedFile,
        supplement: Option<MappedFile>,
        package: Option<MappedFile>,
    ) -> Self {
        let files: Vec<_> = [file].into_iter().chain(supplement).map(Sections::new).collect();
        let mut dwarf = files[0].dwarf();
        if let Some(supplement) = files.get(1) {
            dwarf.set_sup(supplement.dwarf());
        }
        let units = Rc::new(Units::new(dwarf, files));
        Self {
            by_address: units.by_address(),
            split: SplitUnits::new(package),
            units,
            tables: HashMap::new(),
        }
    }

    /// The function at `address`, then each one inlined there, under their linker's names. A name is
    /// empty if the DWARF has none. A `.dwo` file is looked for in `places`, and may take `room` bytes.
    pub(crate) fn functions(
        &mut self,
        address: u64,
        places: &Places,
        room: u64,
    ) -> (Vec<Function>, Option<Shortfall>) {
        for offset in self.by_address.containing(address).copied().collect::<Vec<_>>() {
            if let Err(shortfall) = self.parse(offset, places, room) {
                return (Vec::new(), Some(shortfall));
            }
            let Some(tables) = self.tables.get(&offset) else { continue };
            let functions = tables.functions_at(address, &self.units);
            if !functions.is_empty() {
                let missing = tables.functions.as_ref().err().cloned();
                return (functions, missing.map(Shortfall::Missing));
            }
        }
        (Vec::new(), None)
    }

    /// Parses the tables of the unit at `offset`, unless that has been done or the unit is damaged.
    fn parse(&mut self, offset: usize, places: &Places, room: u64) -> Result<(), Shortfall> {
        let Some(unit) = self.units.at(offset).filter(|_| !self.tables.contains_key(&offset))
        else {
            return Ok(());
        };
        let functions = match self.split.entries_of(&self.units, &unit, places, room) {
            Ok((units, unit)) => Ok(Functions::parse(units, unit)),
            Err(Shortfall::Missing(path)) => Err(path),
            Err(shortfall @ Shortfall::NoRoom(_)) => return Err(shortfall),
        };
        self.tables.insert(offset, Tables { lines: Lines::parse(&unit), unit, functions });
        Ok(())
    }
}

impl Tables {
    fn functions_at(&self, address: u64, units: &Units) -> Vec<Function> {
        let line = self.lines.at(address);
        let mut calls = self.functions.as_ref().map_or(Vec::new(), |found| found.at(address));
        if calls.is_empty() && line.is_some() {
            calls.push(Call::default());
        }
        // Each function is at the place from which it calls the next, and the last is at `line`.
        let positions = calls.iter().skip(1).map(|call| call.called_from).chain([line]);
        let unit = self.unit.unit_ref(units.dwarf());
        let function = |(call, position): (&Call, Option<Position>)| Function {
            name: call.name.clone(),
            file: position.and_then(|position| position.path(unit)),
            line: position.and_then(Position::line),
        };
        calls.iter().zip(positions).map(function).collect()
    }
}

/// The bytes are copied before they are checked, since the file could change and spoil a `str`.
fn text(bytes: &Bytes) -> String {
    let copy = bytes.to_vec();
    String::from_utf8_lossy_owned(copy)
}
