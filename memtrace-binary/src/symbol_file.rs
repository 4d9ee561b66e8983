//! A file in which names can be looked up. It is held open, and so outlasts its path.

use std::fs::File;
use std::path::PathBuf;
use std::sync::OnceLock;

use anyhow::Result;

use crate::dwarf::bytes_to_open;
use crate::elf::Elf;
use crate::file::{MappedFile, Stamp, path_of};
use crate::supplement::{self, SupplementLink};
use crate::truncation::guarded;

pub struct SymbolFile {
    file: File,
    stamp: Stamp,
    has_dwarf: bool,
    supplement: Option<SupplementLink>,
    /// This is found out on first use, since it reads all over the file and would delay an attach.
    dwarf_bytes: OnceLock<u64>,
}

impl SymbolFile {
    pub(crate) fn new(mapped: &MappedFile) -> Result<Self> {
        let elf = Elf::parse(mapped.bytes())?;
        Ok(Self {
            file: mapped.file().try_clone()?,
            stamp: mapped.stamp(),
            has_dwarf: elf.has_dwarf(),
            supplement: SupplementLink::of(&elf),
            dwarf_bytes: OnceLock::new(),
        })
    }

    /// Takes a debug file or a supplement from elsewhere, if it has this build ID.
    pub fn with_build_id(file: File, build_id: &str) -> Option<Self> {
        let mapped = MappedFile::new(file).ok()?;
        guarded(|| Self::identified(&mapped, build_id))?
    }

    /// Takes a file if `id` is its build ID, or its checksum as a supplement.
    pub(crate) fn identified(mapped: &MappedFile, id: &str) -> Option<Self> {
        let elf = Elf::parse(mapped.bytes()).ok()?;
        let is_same =
            elf.build_id().into_iter().chain(supplement::checksum(&elf)).any(|it| it == id);
        is_same.then(|| Self::new(mapped).ok())?
    }

    pub(crate) fn has_dwarf(&self) -> bool {
        self.has_dwarf
    }

    pub(crate) fn supplement(&self) -> Option<&SupplementLink> {
        self.supplement.as_ref()
    }

    /// About how much memory it takes to look up a first address in the file's DWARF.
    pub(crate) fn dwarf_bytes(&self) -> u64 {
        let estimate = || guarded(|| self.map().as_ref().map(bytes_to_open))?;
        *self.dwarf_bytes.get_or_init(|| estimate().unwrap_or(0))
    }

    /// `None` once the file has been overwritten, since its names would be another program's.
    pub(crate) fn path(&self) -> Option<PathBuf> {
        (Stamp::of(&self.file).ok()? == self.stamp).then(|| path_of(&self.file))
    }

    /// Like [`Self::path`], this is `None` once the file has been overwritten.
    pub(crate) fn map(&self) -> Option<MappedFile> {
        let mapped = MappedFile::new(self.file.try_clone().ok()?).ok()?;
        (mapped.stamp() == self.stamp).then_some(mapped)
    }
}
