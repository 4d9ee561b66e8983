//! Finds the files that hold a module's names, and makes sure that they are its own.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::debug_search::Places;
use crate::elf::Elf;
use crate::file::{MappedFile, memory_file};

const MAX_MINI_DEBUG_INFO_BYTES: usize = 256 << 20;

/// The separate debug file of a binary that has no DWARF of its own.
pub(crate) fn find(elf: &Elf<'_>, places: &Places) -> Option<MappedFile> {
    if elf.has_dwarf() {
        return None;
    }
    let (build_id, link) = (elf.build_id(), elf.debug_link());
    let link_name = link.map(|(name, _)| Path::new(OsStr::from_bytes(name)));
    let own_name = places.file_name();
    let mut names = vec![own_name.with_added_extension("debug"), own_name.into()];
    names.splice(..0, link_name.and_then(Path::file_name).map(PathBuf::from));

    places.named(&names, build_id.as_deref()).find(|candidate| {
        let Some(found) =
            Elf::parse(candidate.bytes()).ok().filter(|found| found.check_limits().is_ok())
        else {
            return false;
        };
        let adds_symbols = found.section(".symtab").is_some() && elf.section(".symtab").is_none();
        (found.has_dwarf() || adds_symbols)
            && match (&build_id, link) {
                (Some(_), _) => found.build_id() == build_id,
                (None, Some((_, crc))) => crc32fast::hash(candidate.bytes()) == crc,
                (None, None) => false,
            }
    })
}

/// The compressed symbol table that Fedora and its kin leave in stripped files.
pub(crate) fn mini_debug_info(elf: &Elf<'_>) -> Option<MappedFile> {
    let mut compressed = elf.section(".gnu_debugdata")?;
    let mut output =
        Bounded { file: BufWriter::new(memory_file().ok()?), room: MAX_MINI_DEBUG_INFO_BYTES };
    lzma_rs::xz_decompress(&mut compressed, &mut output).ok()?;
    MappedFile::new(output.file.into_inner().ok()?)
        .ok()
        .filter(|file| Elf::parse(file.bytes()).is_ok())
}

struct Bounded {
    file: BufWriter<File>,
    room: usize,
}

impl Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.room = self.room.checked_sub(bytes.len()).ok_or(io::ErrorKind::FileTooLarge)?;
        self.file.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}
