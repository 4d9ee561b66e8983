//! The DWARF sections of one file, inflated where they are compressed.

use std::io::Read;
use std::ops::{Deref, Range};
use std::rc::Rc;

use gimli::{CloneStableDeref, EndianReader, LittleEndian, SectionId, StableDeref};
use object::{CompressedData, CompressionFormat};

use crate::elf::Elf;
use crate::file::MappedFile;

/// The sections that names and lines come from. The others describe variables, types and macros.
const NEEDED: [SectionId; 11] = [
    SectionId::DebugAbbrev,
    SectionId::DebugAddr,
    SectionId::DebugAranges,
    SectionId::DebugCuIndex,
    SectionId::DebugInfo,
    SectionId::DebugLine,
    SectionId::DebugLineStr,
    SectionId::DebugRanges,
    SectionId::DebugRngLists,
    SectionId::DebugStr,
    SectionId::DebugStrOffsets,
];
/// A parsed table of lines is about this many times as large as the program that encodes it.
const LINE_TABLE_GROWTH: u64 = 8;

/// A part of a section, which keeps the section alive.
pub(super) type Bytes = EndianReader<LittleEndian, Storage>;

#[derive(Clone)]
pub(super) struct Storage(Rc<Contents>);

enum Contents {
    Mapped(Rc<MappedFile>, Range<usize>),
    Inflated(Vec<u8>),
}

impl Deref for Storage {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &*self.0 {
            Contents::Mapped(file, range) => &file.bytes()[range.clone()],
            Contents::Inflated(bytes) => bytes,
        }
    }
}

impl std::fmt::Debug for Storage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "a section of {} bytes", self.len())
    }
}

// SAFETY: the bytes lie in a mapping or a vector that an `Rc` owns and that is never resized, so they
// keep their address when a `Storage` is moved.
unsafe impl StableDeref for Storage {}
// SAFETY: a clone shares that `Rc`, and so leads to the same bytes.
unsafe impl CloneStableDeref for Storage {}

#[derive(Clone)]
pub(super) struct Sections(Rc<MappedFile>);

impl Sections {
    pub(super) fn new(file: MappedFile) -> Self {
        Self(Rc::new(file))
    }

    pub(super) fn is_intact(&self) -> bool {
        self.0.is_intact()
    }

    /// The DWARF of a program, a debug file or a supplement.
    pub(super) fn dwarf(&self) -> gimli::Dwarf<Bytes> {
        let Ok(dwarf) = gimli::Dwarf::load(|id| Ok::<_, !>(self.load(id, Some(id.name()))));
        dwarf
    }

    /// The DWARF of a `.dwo` file.
    pub(super) fn split_dwarf(&self) -> gimli::Dwarf<Bytes> {
        let Ok(dwarf) = gimli::Dwarf::load(|id| Ok::<_, !>(self.load(id, id.dwo_name())));
        dwarf
    }

    /// The DWARF of a `.dwp` file. Its index has a place in every section for each unit, so none can
    /// be left out.
    pub(super) fn package(&self) -> Option<gimli::DwarfPackage<Bytes>> {
        let load = |id: SectionId| Ok::<_, gimli::Error>(self.named(id.dwo_name()));
        gimli::DwarfPackage::load(load, self.named(None)).ok()
    }

    fn load(&self, id: SectionId, name: Option<&str>) -> Bytes {
        self.named(name.filter(|_| NEEDED.contains(&id)))
    }

    /// A section that is missing or damaged is empty.
    fn named(&self, name: Option<&str>) -> Bytes {
        let contents = name.and_then(|name| self.contents(name));
        Bytes::new(
            Storage(Rc::new(contents.unwrap_or(Contents::Inflated(Vec::new())))),
            LittleEndian,
        )
    }

    fn contents(&self, name: &str) -> Option<Contents> {
        let place = Elf::parse(self.0.bytes()).ok()?.dwarf_section(name)?;
        let stored = place.data(self.0.bytes()).ok()?;
        if stored.format != CompressionFormat::None {
            return inflate(stored).map(Contents::Inflated).inspect(|_| self.0.release());
        }
        let start = place.offset as usize;
        Some(Contents::Mapped(Rc::clone(&self.0), start..start + stored.data.len()))
    }
}

/// Stops at the size that the section's header claims, since memory was granted for that much.
fn inflate(section: CompressedData<'_>) -> Option<Vec<u8>> {
    let decoder: Box<dyn Read> = match section.format {
        CompressionFormat::Zlib => Box::new(flate2::bufread::ZlibDecoder::new(section.data)),
        CompressionFormat::Zstandard => Box::new(zstd::Decoder::with_buffer(section.data).ok()?),
        _ => return None,
    };
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(section.uncompressed_size as usize).ok()?;
    decoder.take(section.uncompressed_size).read_to_end(&mut bytes).ok()?;
    Some(bytes)
}

/// About how much memory it takes to look up a first address in a file's DWARF.
///
/// Compressed sections are inflated at once, and the others are read from the page cache, which the
/// kernel can reclaim. Units are then parsed one at a time. Those of a compressed section cannot be
/// seen from here, so an eighth is added for them.
pub(crate) fn bytes_to_open(file: &MappedFile) -> u64 {
    let Ok(elf) = Elf::parse(file.bytes()) else { return 0 };
    let is_read = |name: &str| name.ends_with(".dwo") || name.ends_with("_index");
    let inflated =
        elf.inflated_bytes(|name| is_read(name) || NEEDED.iter().any(|id| id.name() == name));
    let unit = |section| elf.largest_unit(section).unwrap_or(0);
    let parsed = inflated / 8 + unit(".debug_info") + LINE_TABLE_GROWTH * unit(".debug_line");
    inflated.saturating_add(parsed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_section_is_not_inflated_past_the_size_that_it_claims() {
        let data = &zstd::encode_all(&[7; 100_000][..], 1).unwrap();
        let format = CompressionFormat::Zstandard;
        let bytes = inflate(CompressedData { format, data, uncompressed_size: 100 }).unwrap();
        assert_eq!((bytes.capacity(), bytes), (100, vec![7; 100]));
    }
}
