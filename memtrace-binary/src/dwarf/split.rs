//! Finds the entries of a unit that was compiled with `-gsplit-dwarf`.
//!
//! The program then has only a *skeleton* of the unit. The rest is in a `.dwo` file that the skeleton
//! names, or in a `.dwp` file, which is a package of many. The two halves have the same ID.

use std::path::PathBuf;
use std::rc::Rc;

use super::sections::{Bytes, Sections, bytes_to_open};
use super::units::{Unit, Units};
use super::{Shortfall, text};
use crate::debug_search::Places;
use crate::file::MappedFile;

pub(super) struct SplitUnits {
    package: Option<(gimli::DwarfPackage<Bytes>, Sections)>,
}

impl SplitUnits {
    pub(super) fn new(package: Option<MappedFile>) -> Self {
        Self { package: package.map(Sections::new).and_then(|file| Some((file.package()?, file))) }
    }

    /// The unit that has the entries of `unit`, and the units of its file. Unless `unit` is a
    /// skeleton, that is `unit` itself.
    pub(super) fn entries_of(
        &self,
        units: &Rc<Units>,
        unit: &Rc<Unit>,
        places: &Places,
        room: u64,
    ) -> Result<(Rc<Units>, Rc<Unit>), Shortfall> {
        let Some(id) = unit.dwo_id else { return Ok((Rc::clone(units), Rc::clone(unit))) };
        let other_half = |dwarf, file| {
            let units = Units::new(dwarf, vec![file]);
            let mut found = units.compiled(|_| true).find(|found| found.dwo_id == Some(id))?;
            found.copy_relocated_attributes(unit);
            Some((Rc::new(units), Rc::new(found)))
        };
        if let Some((package, file)) = &self.package
            && let Ok(Some(dwarf)) = package.find_cu(id, units.dwarf())
            && let Some(found) = other_half(dwarf, file.clone())
        {
            return Ok(found);
        }
        let path = dwo_path(units, unit);
        for file in places.linked(&path, None) {
            let needed = bytes_to_open(&file);
            if needed > room {
                return Err(Shortfall::NoRoom(needed));
            }
            let file = Sections::new(file);
            let mut dwarf = file.split_dwarf();
            dwarf.make_dwo(units.dwarf());
            if let Some(found) = other_half(dwarf, file) {
                return Ok(found);
            }
        }
        Err(Shortfall::Missing(path))
    }
}

/// Where the compiler wrote the `.dwo` file.
fn dwo_path(units: &Units, skeleton: &Unit) -> PathBuf {
    let name = skeleton.dwo_name().ok().flatten();
    let name = name.and_then(|name| units.dwarf().attr_string(skeleton, name).ok());
    skeleton.comp_dir.iter().chain(&name).map(text).collect()
}
