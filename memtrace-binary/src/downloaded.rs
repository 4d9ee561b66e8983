//! The files that a debuginfod server has given for a binary, and how they complete its own.

use std::sync::Arc;

use crate::binary::Binary;
use crate::symbol_file::SymbolFile;

#[derive(Clone, Default)]
pub struct Downloaded {
    debug_file: Option<Arc<SymbolFile>>,
    supplement: Option<Arc<SymbolFile>>,
}

impl Downloaded {
    /// Asks `get` for each file that `binary` lacks, by its build ID. Also returns the ID that `get`
    /// had no file for. The supplement's ID is in the debug file, so there is at most one such.
    pub fn gather(
        binary: &Binary,
        mut get: impl FnMut(&str) -> Option<Arc<SymbolFile>>,
    ) -> (Self, Option<String>) {
        let mut lacking = None;
        let mut get = |id: &str| {
            let file = get(id);
            lacking = file.is_none().then(|| id.to_owned());
            file
        };
        let debug_file = binary.build_id().filter(|_| !binary.has_dwarf()).and_then(&mut get);
        let mut files = Self { debug_file, supplement: None };
        let link = files.dwarf_file(binary).and_then(SymbolFile::supplement);
        files.supplement =
            link.filter(|_| files.supplement(binary).is_none()).and_then(|link| get(&link.id));
        (files, lacking)
    }

    /// Whether both have the very same files.
    pub fn is_same(&self, other: &Self) -> bool {
        let addresses =
            |it: &Self| [&it.debug_file, &it.supplement].map(|file| file.as_ref().map(Arc::as_ptr));
        addresses(self) == addresses(other)
    }

    /// The files in which names may be found, best first.
    pub(crate) fn symbol_files<'a>(
        &'a self,
        binary: &'a Binary,
    ) -> impl Iterator<Item = &'a SymbolFile> {
        self.debug_file.as_deref().into_iter().chain(binary.symbol_files())
    }

    pub(crate) fn dwarf_file<'a>(&'a self, binary: &'a Binary) -> Option<&'a SymbolFile> {
        self.symbol_files(binary).find(|file| file.has_dwarf())
    }

    pub(crate) fn supplement<'a>(&'a self, binary: &'a Binary) -> Option<&'a SymbolFile> {
        binary.linked_files().supplement().or(self.supplement.as_deref())
    }
}
