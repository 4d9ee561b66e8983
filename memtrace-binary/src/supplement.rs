//! How a file names its *supplement*, the file into which dwz has moved the DWARF that it shares with
//! other programs. GNU's way is `.gnu_debugaltlink`, and DWARF 5's is `.debug_sup`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use gimli::{EndianSlice, LittleEndian, Reader};

use crate::elf::{Elf, id_text};

pub(crate) struct SupplementLink {
    pub(crate) path: PathBuf,
    /// The supplement's build ID, or its checksum.
    pub(crate) id: String,
}

impl SupplementLink {
    pub(crate) fn of(elf: &Elf<'_>) -> Option<Self> {
        let standard = || debug_sup(elf, false);
        let (path, id) = elf.supplement_link().or_else(standard)?;
        let path = path.get(..libc::PATH_MAX as usize).unwrap_or(path);
        Some(Self { path: OsStr::from_bytes(path).into(), id: id_text(id)? })
    }
}

/// The checksum by which others link to this file, if it is a supplement in DWARF 5's way.
pub(crate) fn checksum(elf: &Elf<'_>) -> Option<String> {
    id_text(debug_sup(elf, true)?.1)
}

/// The path and the checksum in `.debug_sup`, which both ends of a link have.
fn debug_sup<'a>(elf: &Elf<'a>, is_supplement: bool) -> Option<(&'a [u8], &'a [u8])> {
    let mut section = EndianSlice::new(elf.section(".debug_sup")?, LittleEndian);
    let (version, role) = (section.read_u16().ok()?, section.read_u8().ok()?);
    let path = section.read_null_terminated_slice().ok()?;
    let length = section.read_uleb128().ok()?;
    let checksum = section.split(length as usize).ok()?;
    (version == 5 && role == u8::from(is_supplement)).then(|| (path.slice(), checksum.slice()))
}
