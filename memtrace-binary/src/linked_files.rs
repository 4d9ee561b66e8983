//! The further files over which a binary's DWARF may be spread.

use crate::debug_search::Places;
use crate::elf::Elf;
use crate::file::MappedFile;
use crate::symbol_file::SymbolFile;

pub(crate) struct LinkedFiles {
    /// A program may have thousands of `.dwo` files, so each is opened only when it is needed.
    places: Places,
    supplement: Option<SymbolFile>,
    package: Option<SymbolFile>,
}

impl LinkedFiles {
    /// Opens the supplement that one of `files` links to, and the binary's `.dwp` file.
    pub(crate) fn find(places: &Places, files: &[SymbolFile]) -> Self {
        let supplement = files.iter().find_map(SymbolFile::supplement).and_then(|link| {
            let mut candidates = places.linked(&link.path, Some(&link.id));
            candidates.find_map(|file| SymbolFile::identified(&file, &link.id))
        });
        let is_package = |file: &MappedFile| {
            Elf::parse(file.bytes()).is_ok_and(|elf| elf.dwarf_section(".debug_cu_index").is_some())
        };
        let names = [places.file_name().with_added_extension("dwp")];
        let package = places.named(&names, None).find(is_package);
        let package = package.and_then(|file| SymbolFile::new(&file).ok());
        Self { places: places.clone(), supplement, package }
    }

    pub(crate) fn places(&self) -> &Places {
        &self.places
    }

    /// The file into which dwz has moved the entries that several programs share.
    pub(crate) fn supplement(&self) -> Option<&SymbolFile> {
        self.supplement.as_ref()
    }

    /// The `.dwp` file. It may be from another build, and then has none of the binary's units.
    pub(crate) fn package(&self) -> Option<&SymbolFile> {
        self.package.as_ref()
    }
}
