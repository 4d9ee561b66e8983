//! Finds the files that hold a module's names, and makes sure that they are its own.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use crate::elf::Elf;
use crate::file::{MappedFile, memory_file};

const SYSTEM_DIR: &str = "/usr/lib/debug";
const MAX_MINI_DEBUG_INFO_BYTES: usize = 256 << 20;

/// Where debug files may lie, and how they are opened. The caller opens them, because it knows what
/// a target's paths mean and which of them can be trusted.
pub struct DebugSearch<'a> {
    /// The directories that the user has named.
    pub directories: &'a [PathBuf],
    /// Opens a path as the target sees it.
    pub open_in_target: &'a dyn Fn(&Path) -> io::Result<File>,
    /// Opens a path as memtrace itself sees it.
    pub open_own: &'a dyn Fn(&Path) -> io::Result<File>,
}

/// Looks where gdb does: in the directories given, then in the target's root, then in our own.
pub(crate) fn find(elf: &Elf<'_>, path: &Path, search: &DebugSearch<'_>) -> Option<MappedFile> {
    let DebugSearch { directories, open_in_target, open_own } = search;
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
        directories.iter().flat_map(|directory| under(directory)).map(|path| open_own(&path));
    let targets =
        under(Path::new(SYSTEM_DIR)).into_iter().chain(beside).map(|path| open_in_target(&path));
    let ours = under(Path::new(SYSTEM_DIR)).into_iter().map(|path| open_own(&path));
    given.chain(targets).chain(ours).filter_map(|file| MappedFile::new(file.ok()?).ok()).find(
        |candidate| {
            let Some(found) =
                Elf::parse(candidate.bytes()).ok().filter(|found| found.check_limits().is_ok())
            else {
                return false;
            };
            let adds = |section| found.section(section).is_some() && elf.section(section).is_none();
            (adds(".debug_info") || adds(".symtab"))
                && match (&build_id, link) {
                    (Some(_), _) => found.build_id() == build_id,
                    (None, Some((_, crc))) => crc32fast::hash(candidate.bytes()) == crc,
                    (None, None) => false,
                }
        },
    )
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
