//! The few things that are read from an ELF file's headers and tables. Every plain number that is
//! called an address, here and in the decoders, is one as the file counts them.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use memtrace_common::address::FileOffset;
use memtrace_common::arch::USER_ADDRESS_BITS;
use memtrace_profile::units;
use object::elf::{ProgramFlags, ProgramType};
use object::read::elf::{ElfFile64, ProgramHeader};
use object::{
    Architecture, CompressedFileRange, CompressionFormat, LittleEndian, Object, ObjectSection,
    ObjectSymbol, ObjectSymbolTable, RelocationTarget, SectionKind, SymbolKind, SymbolScope, elf,
};

use crate::machine::Machine;

/// What every segment has, whether it may be written, run or neither.
pub(crate) const ANY_FLAGS: ProgramFlags = ProgramFlags(0);
/// No address in a real file comes near this, and sums of those below it cannot overflow.
pub(crate) const MAX_ADDRESS: u64 = 1 << USER_ADDRESS_BITS;

const MAX_CODE_BYTES: u64 = 2 << 30;
const MAX_TABLE_BYTES: u64 = 256 << 20;
/// Work that goes through all of a segment is done only for so many.
const MAX_SEGMENTS: usize = 8;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Segment {
    pub(crate) address: u64,
    pub(crate) offset: u64,
    pub(crate) size: u64,
}

pub(crate) struct FunctionSymbol<'a> {
    /// A name stays bytes, since the file could change and spoil a `str`.
    pub(crate) name: &'a [u8],
    pub(crate) address: u64,
    pub(crate) is_global: bool,
    /// The function is global, and is not hidden from other files.
    pub(crate) is_exported: bool,
}

/// A build ID in hexadecimal, or `None` if no real one has that length.
pub(crate) fn id_text(id: &[u8]) -> Option<String> {
    (2..=64).contains(&id.len()).then(|| id.iter().map(|byte| format!("{byte:02x}")).collect())
}

pub(crate) struct Elf<'a>(ElfFile64<'a, LittleEndian>);

impl<'a> Elf<'a> {
    pub(crate) fn parse(bytes: &'a [u8]) -> Result<Self> {
        let file = ElfFile64::parse(bytes).context("it is not a 64-bit ELF file")?;
        let is_known = matches!(file.architecture(), Architecture::X86_64 | Architecture::Aarch64);
        ensure!(is_known, "it is neither x86-64 nor arm64 code");
        Ok(Self(file))
    }

    pub(crate) fn machine(&self) -> Machine {
        if self.0.architecture() == Architecture::Aarch64 {
            Machine::Arm64
        } else {
            Machine::X86_64
        }
    }

    /// Refuses a file whose code or tables are too large, since inspecting takes time and memory in
    /// proportion to them.
    pub(crate) fn check_limits(&self) -> Result<()> {
        let code: u64 = self.text().iter().map(|range| range.end - range.start).sum();
        let size = |name| self.section(name).map_or(0, <[u8]>::len) as u64;
        for (what, bytes, most) in [
            (
                "code",
                code.max(self.code_segments().iter().map(|segment| segment.size).sum()),
                MAX_CODE_BYTES,
            ),
            ("unwind table", size(".eh_frame"), MAX_TABLE_BYTES),
            ("symbol table", size(".symtab").max(size(".dynsym")), MAX_TABLE_BYTES),
        ] {
            ensure!(
                bytes <= most,
                "its {what} takes {}, and the limit is {}",
                units::bytes(bytes),
                units::bytes(most)
            );
        }
        Ok(())
    }

    pub(crate) fn build_id(&self) -> Option<String> {
        id_text(self.0.build_id().ok()??)
    }

    /// The name of the separate debug file, and its CRC.
    pub(crate) fn debug_link(&self) -> Option<(&'a [u8], u32)> {
        self.0.gnu_debuglink().ok()?
    }

    /// The path and the build ID of the file into which dwz has moved shared DWARF.
    pub(crate) fn supplement_link(&self) -> Option<(&'a [u8], &'a [u8])> {
        self.0.gnu_debugaltlink().ok()?
    }

    /// The entry point, which is 0 for most libraries.
    pub(crate) fn entry(&self) -> u64 {
        self.0.entry()
    }

    pub(crate) fn section(&self, name: &str) -> Option<&'a [u8]> {
        self.section_with_address(name).map(|(_, bytes)| bytes)
    }

    pub(crate) fn section_with_address(&self, name: &str) -> Option<(u64, &'a [u8])> {
        let section = self.0.section_by_name(name)?;
        Some((section.address(), section.data().ok().filter(|bytes| !bytes.is_empty())?))
    }

    pub(crate) fn has_dwarf(&self) -> bool {
        self.dwarf_section(".debug_info").is_some()
    }

    /// Where each DWARF section lies. GNU's older way of compressing one turns `.debug_info` into
    /// `.zdebug_info`; here it has its plain name.
    fn dwarf_sections(&self) -> impl Iterator<Item = (String, CompressedFileRange)> {
        self.0.sections().filter_map(|section| {
            let name = section.name_bytes().ok()?;
            let kind = name.strip_prefix(b".debug_").or_else(|| name.strip_prefix(b".zdebug_"))?;
            let place = section.compressed_file_range().ok().filter(|it| it.compressed_size > 0)?;
            Some((format!(".debug_{}", kind.escape_ascii()), place))
        })
    }

    /// With `-fdebug-types-section`, gcc writes a `.dwo` file with a `.debug_info.dwo` for each type.
    /// The one for the code is the last.
    pub(crate) fn dwarf_section(&self, name: &str) -> Option<CompressedFileRange> {
        Some(self.dwarf_sections().filter(|(found, _)| found == name).last()?.1)
    }

    /// The size that the wanted DWARF sections will have once they are inflated, by their headers.
    /// Those that are not compressed count as nothing.
    pub(crate) fn inflated_bytes(&self, is_wanted: impl Fn(&str) -> bool) -> u64 {
        self.dwarf_sections()
            .filter(|(name, place)| place.format != CompressionFormat::None && is_wanted(name))
            .fold(0, |sum, (_, place)| sum.saturating_add(place.uncompressed_size))
    }

    /// The size of the largest unit in a DWARF section, or `None` if that is missing or compressed.
    pub(crate) fn largest_unit(&self, name: &str) -> Option<u64> {
        let data = self.dwarf_section(name)?.data(self.0.data()).ok()?;
        let mut rest = (data.format == CompressionFormat::None).then_some(data.data)?;
        let units = std::iter::from_fn(|| {
            // A unit begins with its length. In 64-bit DWARF, a mark of four bytes comes before that.
            let (length, unit) = match rest.split_first_chunk()? {
                ([0xff, 0xff, 0xff, 0xff], after) => after
                    .split_first_chunk()
                    .map(|(long, unit)| (u64::from_le_bytes(*long), unit))?,
                (short, unit) => (u32::from_le_bytes(*short).into(), unit),
            };
            rest = unit.get(length as usize..).filter(|_| length > 0)?;
            Some(length)
        });
        units.max()
    }

    pub(crate) fn segments(
        &self,
        kind: ProgramType,
        flags: ProgramFlags,
    ) -> impl Iterator<Item = Segment> {
        let headers = self.0.elf_program_headers().iter();
        headers
            .filter(move |header| {
                header.p_type(LittleEndian) == kind && header.p_flags(LittleEndian).contains(flags)
            })
            .map(|header| Segment {
                address: header.p_vaddr(LittleEndian),
                offset: header.p_offset(LittleEndian),
                size: header.p_filesz(LittleEndian),
            })
            .filter(|segment| segment.address.max(segment.offset).max(segment.size) < MAX_ADDRESS)
    }

    /// The addresses of the first few writable segments, as large as they are in memory.
    pub(crate) fn data(&self) -> Vec<Range<u64>> {
        let headers = self.0.elf_program_headers().iter();
        headers
            .filter(|it| it.p_type(LittleEndian) == elf::PT_LOAD)
            .filter(|it| it.p_flags(LittleEndian).contains(elf::PF_W))
            .map(|it| (it.p_vaddr(LittleEndian), it.p_memsz(LittleEndian)))
            .filter(|&(address, size)| address.max(size) < MAX_ADDRESS)
            .map(|(address, size)| address..address + size)
            .take(MAX_SEGMENTS)
            .collect()
    }

    pub(crate) fn code_segments(&self) -> Vec<Segment> {
        self.segments(elf::PT_LOAD, elf::PF_X).collect()
    }

    /// Where the instructions are. A code segment may hold data too, so sections say it better.
    pub(crate) fn text(&self) -> Vec<Range<u64>> {
        let sections = self.0.sections().filter(|section| section.kind() == SectionKind::Text);
        let mut text: Vec<_> =
            sections.map(|section| (section.address(), section.size())).collect();
        if text.is_empty() {
            text.extend(self.code_segments().iter().map(|segment| (segment.address, segment.size)));
        }
        text.retain(|&(address, size)| address.max(size) < MAX_ADDRESS);
        text.sort_unstable();
        text.into_iter().map(|(address, size)| address..address + size).collect()
    }

    fn segment_at(&self, address: u64) -> Option<Segment> {
        self.segments(elf::PT_LOAD, ANY_FLAGS)
            .find(|segment| address.wrapping_sub(segment.address) < segment.size)
    }

    pub(crate) fn file_offset(&self, address: u64) -> Option<FileOffset> {
        let segment = self.segment_at(address)?;
        Some(FileOffset(address - segment.address + segment.offset))
    }

    /// What is loaded from `address` to the end of its segment.
    pub(crate) fn bytes_from(&self, address: u64) -> &'a [u8] {
        let bytes = self.segment_at(address).and_then(|segment| {
            let start = address - segment.address + segment.offset;
            self.0.data().get(start as usize..(segment.offset + segment.size) as usize)
        });
        bytes.unwrap_or_default()
    }

    /// The word that is loaded at `address`, before any relocation.
    pub(crate) fn word(&self, address: u64) -> Option<u64> {
        self.bytes_from(address).first_chunk().copied().map(u64::from_le_bytes)
    }

    /// The words that the loader sets to an address in this file, each with that address.
    pub(crate) fn relocated_words(&self) -> HashMap<u64, u64> {
        let relocations = self.0.dynamic_relocations().into_iter().flatten();
        let relative = relocations.filter(|(_, it)| it.target() == RelocationTarget::Absolute);
        relative.map(|(address, relocation)| (address, relocation.addend() as u64)).collect()
    }

    /// The addresses at which `bytes` lie in the segments that have these `flags`.
    pub(crate) fn search(&self, bytes: &[u8], flags: ProgramFlags) -> impl Iterator<Item = u64> {
        self.segments(elf::PT_LOAD, flags).take(MAX_SEGMENTS).flat_map(
            move |Segment { address, .. }| {
                memchr::memmem::find_iter(self.bytes_from(address), bytes)
                    .map(move |at| address + at as u64)
            },
        )
    }

    /// The whole file.
    pub(crate) fn bytes(&self) -> &'a [u8] {
        self.0.data()
    }

    pub(crate) fn functions(&self) -> impl Iterator<Item = FunctionSymbol<'a>> {
        let symbols = self.0.dynamic_symbols().chain(self.0.symbols());
        symbols
            .filter(|symbol| symbol.kind() == SymbolKind::Text && symbol.is_definition())
            .filter_map(|symbol| {
                Some(FunctionSymbol {
                    name: symbol.name_bytes().ok()?,
                    address: symbol.address(),
                    is_global: symbol.is_global(),
                    is_exported: symbol.scope() == SymbolScope::Dynamic,
                })
            })
    }

    /// The variables that it exports, with their addresses.
    pub(crate) fn variables(&self) -> impl Iterator<Item = (&'a [u8], u64)> {
        let symbols = self
            .0
            .dynamic_symbols()
            .filter(|symbol| symbol.kind() == SymbolKind::Data && symbol.is_definition());
        symbols.filter_map(|symbol| Some((symbol.name_bytes().ok()?, symbol.address())))
    }

    /// Each variable that has a size, whether it is exported or not, with its addresses.
    pub(crate) fn sized_variables(&self) -> impl Iterator<Item = (&'a [u8], Range<u64>)> {
        let symbols = self.0.dynamic_symbols().chain(self.0.symbols());
        symbols.filter(|it| it.kind() == SymbolKind::Data && it.size() > 0).filter_map(|it| {
            Some((it.name_bytes().ok()?, it.address()..it.address().checked_add(it.size())?))
        })
    }

    /// The address of the variable so named, whether it is exported or not.
    pub(crate) fn variable(&self, name: &str) -> Option<u64> {
        let mut symbols = self.0.dynamic_symbols().chain(self.0.symbols());
        Some(
            symbols
                .find(|it| it.is_definition() && it.name_bytes() == Ok(name.as_bytes()))?
                .address(),
        )
    }

    /// For each slot of the global offset table, the name that it is bound to, and this file's own
    /// function of that name, if any.
    pub(crate) fn linkage(&self) -> HashMap<u64, (&'a [u8], Option<u64>)> {
        let symbols = self.0.dynamic_symbol_table();
        let relocations = self.0.dynamic_relocations().into_iter().flatten();
        relocations
            .filter_map(|(slot, relocation)| {
                let RelocationTarget::Symbol(index) = relocation.target() else { return None };
                let symbol = symbols.as_ref()?.symbol_by_index(index).ok()?;
                Some((
                    slot,
                    (symbol.name_bytes().ok()?, symbol.is_definition().then(|| symbol.address())),
                ))
            })
            .collect()
    }
}
