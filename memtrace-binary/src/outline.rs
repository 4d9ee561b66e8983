//! The little that a survey needs of an ELF file. Reading it takes microseconds, where a whole
//! [`Binary`](crate::Binary) can take seconds.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;

use anyhow::{Context, Result};
use memtrace_common::address::{Address, Bias, ElfAddress};

use crate::allocators::allocator_names;
use crate::elf::{ANY_FLAGS, Elf};
use crate::file::MappedFile;
use crate::go;
use crate::truncation::guarded;

pub struct Outline {
    /// The address at which the file's first byte is loaded.
    origin: u64,
    data: Vec<Range<u64>>,
    variables: HashMap<String, ElfAddress>,
    allocators: Vec<&'static str>,
    go_version: Option<u32>,
}

impl Outline {
    /// Reads the file so named, and keeps the exported variables whose names begin with one of
    /// `variable_prefixes`. Looking for allocators reads all of its symbols, so that must be asked for.
    pub fn read(
        file: File,
        name: &str,
        variable_prefixes: &[&str],
        wants_allocators: bool,
    ) -> Result<Self> {
        let file = MappedFile::new(file)?;
        let read = || {
            let elf = Elf::parse(file.bytes())?;
            elf.check_limits()?;
            let first =
                elf.segments(object::elf::PT_LOAD, ANY_FLAGS).next().context("it loads nothing")?;
            let mut variables = HashMap::new();
            if !variable_prefixes.is_empty() {
                let is_wanted = |name: &[u8]| {
                    variable_prefixes.iter().any(|it| name.starts_with(it.as_bytes()))
                };
                for (name, address) in elf.variables().filter(|(name, _)| is_wanted(name)) {
                    variables
                        .insert(String::from_utf8_lossy(name).into_owned(), ElfAddress(address));
                }
            }
            Ok(Self {
                origin: first.address.wrapping_sub(first.offset),
                data: elf.data(),
                variables,
                go_version: go::minor_version(&elf),
                allocators: if wants_allocators { allocator_names(&elf, name) } else { Vec::new() },
            })
        };
        guarded(read).context("it is damaged")?
    }

    /// How far the file was moved, if its first byte is mapped at `start`.
    pub fn bias(&self, start: Address) -> Bias {
        Bias(start.0.wrapping_sub(self.origin))
    }

    /// Where its variables lie, also those that begin as zeros and so take no room in the file.
    pub fn data(&self) -> impl Iterator<Item = Range<ElfAddress>> {
        self.data.iter().map(|range| ElfAddress(range.start)..ElfAddress(range.end))
    }

    pub fn variables(&self) -> &HashMap<String, ElfAddress> {
        &self.variables
    }

    /// This is 22 for a program that Go 1.22 has built.
    pub fn go_version(&self) -> Option<u32> {
        self.go_version
    }

    /// The names of the allocators that it holds, by their functions or by the marks that they leave.
    pub fn allocators(&self) -> &[&'static str] {
        &self.allocators
    }
}
