//! Finds the files that hold a module's names, and makes sure that they are its own.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use anyhow::Result;

use super::elf::{Elf, Image, Stamp, memory_file};
use crate::process::{Root, open_regular, path_of};

const SYSTEM_DIR: &str = "/usr/lib/debug";
const MAX_MINI_DEBUG_INFO_BYTES: usize = 256 << 20;

pub(crate) struct SymbolFile {
    file: File,
    stamp: Stamp,
    /// Whether it has DWARF that is safe to give to blazesym.
    pub(crate) has_dwarf: bool,
}

impl SymbolFile {
    pub(crate) fn new(image: &Image) -> Result<Self> {
        let elf = image.parse()?;
        let has_dwarf =
            elf.section(".debug_info").is_some() && has_harmless_links(&elf, &image.file);
        Ok(Self { file: image.file.try_clone()?, stamp: image.stamp, has_dwarf })
    }

    /// A debug file from elsewhere, if it has this build ID.
    pub(crate) fn with_build_id(file: File, build_id: &str) -> Option<Self> {
        let image = Image::map(file).ok()?;
        (image.parse().ok()?.build_id()? == build_id).then(|| Self::new(&image).ok())?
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

/// Looks where gdb does: in the directories given, then in the target's root, then in our own.
pub(super) fn find(
    elf: &Elf<'_>,
    path: &Path,
    root: &Root,
    directories: &[PathBuf],
) -> Option<Image> {
    if elf.section(".debug_info").is_some() {
        return None;
    }
    let (build_id, link) = (elf.build_id(), elf.debug_link());
    let link_name = link.map(|(name, _)| Path::new(OsStr::from_bytes(name)));
    let own_name = path.file_name()?;
    let mut names = vec![Path::new(own_name).with_added_extension("debug"), own_name.into()];
    names.splice(..0, link_name.and_then(Path::file_name).map(PathBuf::from));

    let directory: PathBuf =
        path.parent()?.components().filter(|part| matches!(part, Component::Normal(_))).collect();
    let by_id = build_id
        .iter()
        .map(|id| PathBuf::from(format!(".build-id/{}/{}.debug", &id[..2], &id[2..])));
    let by_name = names.iter().flat_map(|name| [directory.join(name), name.clone()]);
    let relative: Vec<PathBuf> = by_id.chain(by_name).collect();
    let under = |base: &Path| relative.iter().map(|path| base.join(path)).collect::<Vec<_>>();
    let beside =
        names.iter().flat_map(|name| [directory.join(name), directory.join(".debug").join(name)]);

    let given =
        directories.iter().flat_map(|directory| under(directory)).map(|path| open_regular(&path));
    let targets =
        under(Path::new(SYSTEM_DIR)).into_iter().chain(beside).map(|path| root.open(&path));
    let ours = under(Path::new(SYSTEM_DIR)).into_iter().map(|path| open_regular(&path));
    given.chain(targets).chain(ours).filter_map(|file| Image::map(file.ok()?).ok()).find(
        |candidate| {
            let Some(found) = candidate.parse().ok().filter(|found| found.check_limits().is_ok())
            else {
                return false;
            };
            let adds = |section| found.section(section).is_some() && elf.section(section).is_none();
            (adds(".debug_info") || adds(".symtab"))
                && match (&build_id, link) {
                    (Some(_), _) => found.build_id() == build_id,
                    (None, Some((_, crc))) => crc32fast::hash(&candidate.bytes) == crc,
                    (None, None) => false,
                }
        },
    )
}

/// The compressed symbol table that Fedora and its kin leave in stripped files.
pub(super) fn mini_debug_info(elf: &Elf<'_>) -> Option<Image> {
    let mut compressed = elf.section(".gnu_debugdata")?;
    let mut output =
        Bounded { file: BufWriter::new(memory_file().ok()?), room: MAX_MINI_DEBUG_INFO_BYTES };
    lzma_rs::xz_decompress(&mut compressed, &mut output).ok()?;
    Image::map(output.file.into_inner().ok()?).ok().filter(|image| image.parse().is_ok())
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
