//! From an address in a binary to the functions there. A wrong name is worse than none, so an
//! address must lie inside a symbol, not merely after one.

use std::cell::OnceCell;

use blazesym::symbolize::source::{Elf, Source};
use blazesym::symbolize::{Input, Symbolizer};
use memtrace_common::address::ElfAddress;
use memtrace_profile::record::Function;

use crate::binary::Binary;
use crate::demangle::plain_name;
use crate::downloaded::Downloaded;
use crate::dwarf::{DwarfReader, Shortfall};
use crate::eh_frame::BEFORE_FIBER_EXIT;
use crate::go::GoNames;
use crate::symbol_file::SymbolFile;
use crate::truncation::guarded;

enum Dwarf {
    Unopened,
    Open(Box<DwarfReader>),
    /// It is not wanted, or there is none that can be read.
    Unread,
}

/// Keeps what has been parsed of one binary's files, which can be large. It knows files by their
/// descriptors, so it must not be used for another binary.
pub struct SymbolReader {
    downloaded: Downloaded,
    symbol_tables: Symbolizer,
    dwarf: Dwarf,
    go: OnceCell<Option<GoNames>>,
}

impl SymbolReader {
    pub fn with_dwarf(downloaded: Downloaded) -> Self {
        let builder = Symbolizer::builder().enable_auto_reload(false).enable_demangling(false);
        Self {
            downloaded,
            symbol_tables: builder.build(),
            dwarf: Dwarf::Unopened,
            go: OnceCell::new(),
        }
    }

    /// A reader of symbol tables alone. It takes little memory, but knows no source lines and no
    /// inlined functions.
    pub fn without_dwarf(downloaded: Downloaded) -> Self {
        Self { dwarf: Dwarf::Unread, ..Self::with_dwarf(downloaded) }
    }

    /// The files that it reads beside the binary's own.
    pub fn downloaded(&self) -> &Downloaded {
        &self.downloaded
    }

    /// About how much memory a reader with DWARF takes for its first address in `binary`, or `None`
    /// if there is no DWARF to read.
    pub fn dwarf_bytes(binary: &Binary, downloaded: &Downloaded) -> Option<u64> {
        let linked = [downloaded.supplement(binary), binary.linked_files().package()];
        let files = linked.into_iter().flatten().chain([downloaded.dwarf_file(binary)?]);
        files.map(SymbolFile::dwarf_bytes).reduce(u64::saturating_add)
    }

    /// The function at `address`, then each one inlined there. If a `.dwo` file must be opened for
    /// that, it may take `room` bytes of memory.
    pub fn functions(
        &mut self,
        binary: &Binary,
        address: ElfAddress,
        room: u64,
    ) -> (Vec<Function>, Option<Shortfall>) {
        let go =
            self.go.get_or_init(|| GoNames::of(binary)).as_ref().map(|it| it.functions(address));
        // The table names the C functions of a cgo program too, but has no lines for them.
        if let Some(functions) = go.filter(|functions| functions.iter().any(|it| it.line.is_some()))
        {
            return (functions, None);
        }
        // A frame lies one byte before its return address, which here is outside the function.
        let address = address.0 + u64::from(binary.rule(address) == BEFORE_FIBER_EXIT);
        let (mut functions, shortfall) =
            guarded(|| self.in_dwarf(binary, address, room)).flatten().unwrap_or_default();
        // Where the DWARF is damaged or has only lines, the symbol table may still be good.
        if functions.first().is_none_or(|outermost| outermost.name.is_empty()) {
            let Some(name) = self.in_symbol_tables(binary, address, !functions.is_empty()) else {
                return (Vec::new(), shortfall);
            };
            functions.resize_with(functions.len().max(1), Function::default);
            functions[0].name = name;
        }
        functions.iter_mut().for_each(|function| function.name = plain_name(&function.name));
        functions.retain(|function| !function.name.is_empty());
        (functions, shortfall)
    }

    fn in_dwarf(
        &mut self,
        binary: &Binary,
        address: u64,
        room: u64,
    ) -> Option<(Vec<Function>, Option<Shortfall>)> {
        let file = self.downloaded.dwarf_file(binary).filter(|file| file.path().is_some())?;
        let (linked, supplement) = (binary.linked_files(), self.downloaded.supplement(binary));
        if matches!(self.dwarf, Dwarf::Unopened) {
            self.dwarf = Dwarf::Unread;
            let [supplement, package] = [supplement, linked.package()].map(|file| file?.map());
            self.dwarf = Dwarf::Open(Box::new(DwarfReader::open(file.map()?, supplement, package)));
        }
        let Dwarf::Open(reader) = &mut self.dwarf else { return None };
        let (functions, shortfall) = reader.functions(address, linked.places(), room);
        let missing = file.supplement().filter(|_| supplement.is_none());
        Some((functions, shortfall.or(missing.map(|link| Shortfall::Missing(link.path.clone())))))
    }

    /// A symbol without a size counts past its first byte only if the address `has_line`.
    fn in_symbol_tables(&self, binary: &Binary, address: u64, has_line: bool) -> Option<String> {
        let look_up = |file: &SymbolFile| {
            let source = Source::Elf(Elf { debug_syms: false, ..Elf::new(file.path()?) });
            let found = self.symbol_tables.symbolize_single(&source, Input::VirtOffset(address));
            let symbol = found.ok()?.into_sym()?;
            let is_inside = symbol.size.is_some() || has_line || symbol.offset == 0;
            (is_inside && !symbol.name.is_empty()).then(|| symbol.name.into_owned())
        };
        self.downloaded.symbol_files(binary).find_map(|file| guarded(|| look_up(file))?)
    }
}
