//! From an address in a binary to the functions there. A wrong name is worse than none, so an
//! address must lie inside a symbol, not merely after one.

use blazesym::symbolize::source::{Elf, Source};
use blazesym::symbolize::{CodeInfo, Input, Sym, Symbolizer};
use memtrace_common::address::ElfAddress;
use memtrace_profile::record::Function;

use crate::binary::Binary;
use crate::demangle::plain_name;
use crate::symbol_file::SymbolFile;
use crate::truncation::guarded;

/// Keeps what has been parsed of one binary's files, which can be large. It knows files by their
/// descriptors, so it must not be used for another binary.
pub struct SymbolReader {
    symbolizer: Symbolizer,
    reads_dwarf: bool,
}

impl SymbolReader {
    pub fn with_dwarf() -> Self {
        let builder = Symbolizer::builder().enable_auto_reload(false).enable_demangling(false);
        Self { symbolizer: builder.build(), reads_dwarf: true }
    }

    /// A reader of symbol tables alone. It takes little memory, but knows no source lines and no
    /// inlined functions.
    pub fn without_dwarf() -> Self {
        Self { reads_dwarf: false, ..Self::with_dwarf() }
    }

    /// About how much memory a reader with DWARF takes for its first address in `binary`, or `None`
    /// if there is no DWARF to read.
    pub fn dwarf_bytes(binary: &Binary, downloaded: Option<&SymbolFile>) -> Option<u64> {
        let files = downloaded.into_iter().chain(binary.symbol_files());
        files.filter_map(SymbolFile::dwarf_bytes).reduce(u64::saturating_add)
    }

    /// The function at `address`, then each one inlined there. A `downloaded` debug file is
    /// preferred to the binary's own.
    pub fn functions(
        &self,
        binary: &Binary,
        downloaded: Option<&SymbolFile>,
        address: ElfAddress,
    ) -> Vec<Function> {
        // Where the DWARF is damaged, the symbol table may still be good.
        let mut attempts = (downloaded.into_iter().chain(binary.symbol_files()))
            .flat_map(|file| [(file, true), (file, false)])
            .filter(|&(file, dwarf)| !dwarf || self.reads_dwarf && file.has_dwarf());
        let found = attempts.find_map(|(file, debug_syms)| {
            let source = Source::Elf(Elf { debug_syms, ..Elf::new(file.path()?) });
            guarded(|| self.look_up(&source, address))?
        });
        found.unwrap_or_default()
    }

    fn look_up(&self, source: &Source<'_>, address: ElfAddress) -> Option<Vec<Function>> {
        let symbol = self.symbolizer.symbolize_single(source, Input::VirtOffset(address.0)).ok()?;
        let symbol = symbol.into_sym()?;
        let is_inside = symbol.size.is_some() || symbol.code_info.is_some() || symbol.offset == 0;
        (is_inside && !symbol.name.is_empty()).then(|| functions(&symbol))
    }
}

fn functions(symbol: &Sym<'_>) -> Vec<Function> {
    let inlined =
        symbol.inlined.iter().map(|inlined| function(&inlined.name, inlined.code_info.as_ref()));
    let all = std::iter::once(function(&symbol.name, symbol.code_info.as_deref())).chain(inlined);
    all.filter(|function| !function.name.is_empty()).collect()
}

fn function(symbol: &str, code: Option<&CodeInfo<'_>>) -> Function {
    Function {
        name: plain_name(symbol),
        file: code.map(|code| code.to_path().to_string_lossy().into_owned()),
        line: code.and_then(|code| code.line),
    }
}
