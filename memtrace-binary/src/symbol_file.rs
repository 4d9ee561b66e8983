//! A file in which names can be looked up. It is held open, and so outlasts its path.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::Result;

use crate::elf::Elf;
use crate::file::{MappedFile, Stamp, path_of};
use crate::truncation::guarded;

/// A parsed table of lines is about this many times as large as the program that encodes it.
const LINE_TABLE_GROWTH: u64 = 8;

pub struct SymbolFile {
    file: File,
    stamp: Stamp,
    /// The files to which its DWARF links. `None` if it has no DWARF that is safe to give to blazesym.
    dwarf_links: Option<Vec<PathBuf>>,
    /// This is found out on first use, since it reads all over the file and would delay an attach.
    dwarf_bytes: OnceLock<u64>,
}

impl SymbolFile {
    pub(crate) fn new(mapped: &MappedFile) -> Result<Self> {
        let elf = Elf::parse(mapped.bytes())?;
        let (file, stamp) = (mapped.file().try_clone()?, mapped.stamp());
        let dwarf_links = elf.section(".debug_info").and_then(|_| harmless_links(&elf, &file));
        Ok(Self { file, stamp, dwarf_links, dwarf_bytes: OnceLock::new() })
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
        self.dwarf_links.is_some()
    }

    /// About how much memory it takes to look up a first address in the file's DWARF.
    pub(crate) fn dwarf_bytes(&self) -> Option<u64> {
        let links = self.dwarf_links.as_ref()?;
        Some(*self.dwarf_bytes.get_or_init(|| {
            let open = |path| File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
            let files = links.iter().map(open).chain([self.file.try_clone()]).flatten();
            files.filter_map(|file| guarded(|| bytes_to_open(file))?).fold(0, u64::saturating_add)
        }))
    }

    /// `None` once the file has been overwritten, since its names would be another program's.
    pub(crate) fn path(&self) -> Option<PathBuf> {
        (Stamp::of(&self.file).ok()? == self.stamp).then(|| path_of(&self.file))
    }
}

/// blazesym inflates all compressed sections at once, and reads the others from the page cache, which
/// the kernel can reclaim. It then parses one unit at a time. The units of a compressed section
/// cannot be seen from here, so an eighth is added for those.
fn bytes_to_open(file: File) -> Option<u64> {
    let mapped = MappedFile::new(file).ok()?;
    let elf = Elf::parse(mapped.bytes()).ok()?;
    let (unit, inflated) = (|section| elf.largest_unit(section).unwrap_or(0), elf.inflated_bytes());
    let parsed = inflated / 8 + unit(".debug_info") + LINE_TABLE_GROWTH * unit(".debug_line");
    Some(inflated.saturating_add(parsed))
}

/// The files to which a DWARF file links, or `None` if one is not a regular file. blazesym follows
/// such links by itself, in our own file system, and would block on a FIFO there.
fn harmless_links(elf: &Elf<'_>, file: &File) -> Option<Vec<PathBuf>> {
    let own_path = std::fs::read_link(path_of(file)).unwrap_or_default();
    let directory = own_path.parent().unwrap_or(Path::new("/"));
    let links = elf.debug_link().map(|(name, _)| name).into_iter().chain(elf.supplement_link());
    let mut found: Vec<_> = links
        .map(OsStr::from_bytes)
        .flat_map(|link| [directory.join(link), directory.join(".debug").join(link)])
        .filter(|path| path.exists() && *path != own_path)
        .collect();
    // An absolute link gives the same path twice.
    found.dedup();
    (elf.section(".debug_sup").is_none() && found.iter().all(|path| path.is_file()))
        .then_some(found)
}
