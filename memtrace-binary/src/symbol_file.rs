//! A file in which names can be looked up. It is held open, and so outlasts its path.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::elf::Elf;
use crate::file::{MappedFile, Stamp, path_of};
use crate::truncation::guarded;

pub struct SymbolFile {
    file: File,
    stamp: Stamp,
    has_dwarf: bool,
}

impl SymbolFile {
    pub(crate) fn new(mapped: &MappedFile) -> Result<Self> {
        let elf = Elf::parse(mapped.bytes())?;
        let has_dwarf =
            elf.section(".debug_info").is_some() && has_harmless_links(&elf, mapped.file());
        Ok(Self { file: mapped.file().try_clone()?, stamp: mapped.stamp(), has_dwarf })
    }

    /// Takes a debug file from elsewhere, if it has this build ID.
    pub fn with_build_id(file: File, build_id: &str) -> Option<Self> {
        let mapped = MappedFile::new(file).ok()?;
        guarded(|| {
            let is_same = Elf::parse(mapped.bytes()).ok()?.build_id()? == build_id;
            is_same.then(|| Self::new(&mapped).ok())?
        })?
    }

    /// Whether the file has DWARF that is safe to give to blazesym.
    pub(crate) fn has_dwarf(&self) -> bool {
        self.has_dwarf
    }

    /// `None` once the file has been overwritten, since its names would be another program's.
    pub(crate) fn path(&self) -> Option<PathBuf> {
        (Stamp::of(&self.file).ok()? == self.stamp).then(|| path_of(&self.file))
    }
}

/// blazesym follows a DWARF file's links by itself, in our own file system, and would block on a
/// FIFO there.
fn has_harmless_links(elf: &Elf<'_>, file: &File) -> bool {
    let own_path = std::fs::read_link(path_of(file)).unwrap_or_default();
    let directory = own_path.parent().unwrap_or(Path::new("/"));
    let links = elf.debug_link().map(|(name, _)| name).into_iter().chain(elf.supplement_link());
    let mut candidates = links
        .map(OsStr::from_bytes)
        .flat_map(|link| [directory.join(link), directory.join(".debug").join(link)]);
    elf.section(".debug_sup").is_none()
        && candidates.all(|path| path.metadata().map_or(true, |metadata| metadata.is_file()))
}
