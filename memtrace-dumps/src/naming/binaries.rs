//! Finds the file of each module on this machine, and looks up names in it.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use foldhash::HashMap;
use memtrace_binary::{
    Binary, DebugSearch, Downloaded, Inspection, Interests, Stamp, SymbolReader,
};
use memtrace_common::address::FileOffset;
use memtrace_profile::record::Location;

use super::evidence::{Evidence, Match, Mismatch};
use crate::dump::Module;
use crate::files::open_regular;

/// A `.dwo` file may take this much memory.
const ROOM_FOR_DWARF: u64 = 2 << 30;

pub(super) struct Found {
    /// The number by which [`Binaries::name`] knows the file.
    pub(super) index: usize,
    pub(super) path: PathBuf,
    pub(super) quality: Match,
}

pub(super) enum Lack {
    Missing,
    Unreadable { path: PathBuf, reason: String },
    Changed { path: PathBuf, mismatch: Mismatch },
}

/// The binaries that have been read. Several processes usually share them.
pub(super) struct Binaries {
    search: DebugSearch,
    /// The index of each file that has been inspected, or the reason that it is of no use.
    known: HashMap<Stamp, Result<usize, String>>,
    readers: Vec<(Binary, SymbolReader)>,
}

impl Binaries {
    pub(super) fn new(debug_dirs: &[PathBuf]) -> Self {
        Self::with_search(DebugSearch {
            directories: debug_dirs.into(),
            open_in_target: Arc::new(|path| open_regular(&Path::new("/").join(path))),
            open_own: open_regular,
        })
    }

    #[cfg(any(test, feature = "fuzz"))]
    pub(super) fn none() -> Self {
        Self::with_search(DebugSearch::nowhere())
    }

    fn with_search(search: DebugSearch) -> Self {
        Self { search, known: HashMap::default(), readers: Vec::new() }
    }

    /// The first file that fits the evidence: in the debug directories, at the module's own path, or
    /// in the `dump_directory`. If none does, this tells what is wrong with the first that is there.
    pub(super) fn find(
        &mut self,
        module: &Module,
        evidence: &Evidence,
        dump_directory: &Path,
    ) -> Result<Found, Lack> {
        let (whole, name) = (module.path.trim_start_matches('/'), module.file_name());
        let given = self.search.directories.iter().flat_map(|it| [it.join(whole), it.join(name)]);
        let paths: Vec<_> =
            given.chain([(&module.path).into(), dump_directory.join(name)]).collect();
        let mut lack = None;
        for path in paths.into_iter().filter(|_| !name.is_empty()) {
            let outcome = match (self.search.open_own)(&path) {
                Err(error) if is_absent(&error) => continue,
                Err(error) => Err(Lack::Unreadable { path, reason: error.to_string() }),
                Ok(file) => self.try_file(&file, path, module, evidence),
            };
            match outcome {
                Ok(found) => return Ok(found),
                Err(Lack::Missing) => {}
                Err(other @ (Lack::Unreadable { .. } | Lack::Changed { .. })) => {
                    lack.get_or_insert(other);
                }
            }
        }
        Err(lack.unwrap_or(Lack::Missing))
    }

    fn try_file(
        &mut self,
        file: &File,
        path: PathBuf,
        module: &Module,
        evidence: &Evidence,
    ) -> Result<Found, Lack> {
        let index = match self.inspect(file, Path::new(&module.path)) {
            Ok(index) => index,
            Err(reason) => return Err(Lack::Unreadable { path, reason }),
        };
        let (binary, _) = &self.readers[index];
        // A separate debug file may have its binary's name, but it holds none of the code.
        if binary.code().all(|code| code.is_empty()) {
            return Err(Lack::Missing);
        }
        match evidence.judge(module, binary, file) {
            Ok(quality) => Ok(Found { index, path, quality }),
            Err(mismatch) => Err(Lack::Changed { path, mismatch }),
        }
    }

    fn inspect(&mut self, file: &File, path_in_process: &Path) -> Result<usize, String> {
        let stamp = Stamp::of(file).map_err(|error| error.to_string())?;
        let read = || {
            let file = file.try_clone().map_err(|error| error.to_string())?;
            let inspection = Inspection::begin(file, path_in_process, &self.search);
            let inspection = inspection.map_err(|it| it.to_string())?.ok_or("it is no ELF file")?;
            let binary =
                Binary::new(&inspection, &Interests { names_only: true, ..Interests::default() });
            let reader = SymbolReader::with_dwarf(Downloaded::default());
            self.readers.push((binary.map_err(|error| error.to_string())?, reader));
            Ok(self.readers.len() - 1)
        };
        self.known.entry(stamp).or_insert_with(read).clone()
    }

    /// Names a location whose offset counts from the start of the file, and has that offset count as
    /// the ELF file does. Returns whether the code there is an allocator's own.
    pub(super) fn name(&mut self, index: usize, location: &mut Location) -> bool {
        let (binary, reader) = &mut self.readers[index];
        let Some(address) = binary.address_of(FileOffset(location.offset)) else { return false };
        location.offset = address.0;
        location.build_id = binary.build_id().map(str::to_owned);
        location.functions = reader.functions(binary, address, ROOM_FOR_DWARF).0;
        binary.plan().owns(address, location.functions.first().map(|it| it.name.as_str()))
    }
}

fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}
