//! The names of a binary's global variables, from its symbols or from those of its debug file.

use std::fs::File;
use std::ops::Range;
use std::path::Path;

use memtrace_common::address::ElfAddress;

use crate::debug_file;
use crate::debug_search::{DebugSearch, Places};
use crate::demangle::plain_name;
use crate::elf::Elf;
use crate::file::MappedFile;
use crate::truncation::guarded;

/// The variables whose names come after this many bytes of names are left without.
const MAX_BYTES: usize = 8 << 20;

/// The addresses and the symbol of each variable that can be written, in the order of their addresses.
#[derive(Default)]
pub struct Variables(Vec<(Range<u64>, Box<str>)>);

impl Variables {
    /// Reads `file`, which the target has at `path`. `None` if it is damaged.
    pub fn read(file: File, path: &Path, search: &DebugSearch) -> Option<Self> {
        let file = MappedFile::new(file).ok()?;
        guarded(|| {
            let elf = Elf::parse(file.bytes()).ok().filter(|elf| elf.check_limits().is_ok())?;
            let debug_file = debug_file::find(&elf, &Places::new(search, path));
            let debug = debug_file.as_ref().and_then(|it| Elf::parse(it.bytes()).ok());
            let (data, mut bytes) = (elf.data(), 0);
            let all = debug.iter().chain([&elf]).flat_map(Elf::sized_variables);
            let writable = all.filter(|(_, it)| data.iter().any(|data| data.contains(&it.start)));
            let kept = writable.take_while(|(name, _)| {
                bytes += name.len() + size_of::<Range<u64>>();
                bytes <= MAX_BYTES
            });
            let mut variables: Vec<_> =
                kept.map(|(name, range)| (range, String::from_utf8_lossy(name).into())).collect();
            variables.sort_by_key(|(range, _)| range.start);
            variables.dedup_by_key(|(range, _)| range.start);
            Some(Self(variables))
        })?
    }

    /// The name of the variable that holds `address`, and how many of its bytes lie from there on.
    pub fn at(&self, ElfAddress(address): ElfAddress) -> Option<(String, u64)> {
        let after = self.0.partition_point(|(range, _)| range.start <= address);
        let (range, symbol) = self.0[..after].last().filter(|(it, _)| it.contains(&address))?;
        // GCC marks each variable whose type has a `std::string` in it.
        Some((plain_name(symbol).replace("[abi:cxx11]", ""), range.end - address))
    }
}
