//! Finds a Go program's table, and the variables of its runtime's heap profile.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;

use memtrace_common::address::ElfAddress;

use super::table::{NAMES, Place, Table, magic};
use crate::arch::operands;
use crate::elf::{ANY_FLAGS, Elf, MAX_ADDRESS};
use crate::file::MappedFile;
use crate::truncation::guarded;

/// The word of the runtime's `moduledata` that has the address of the code.
const TEXT: u64 = 22;
/// `gofunc` is one of these words. Each is tried, since releases add words before it.
const TREES: Range<u64> = 38..48;
/// So many inlined calls must make sense for a word to be taken for `gofunc`.
const TREES_TO_CHECK: usize = 64;
/// So many places are tried for the header, and for a pointer to each.
const MAX_CANDIDATES: usize = 8;
/// The functions that are decoded are far shorter.
const MAX_FUNCTION_BYTES: u64 = 64 << 10;

#[derive(Clone, Debug)]
pub struct GoProgram {
    minor_version: Option<u32>,
    place: Place,
    code: Range<u64>,
    /// The `FuncID` of the wrappers that the compiler makes, which changes between releases.
    wrapper_id: Option<u8>,
    heap_profile: Option<HeapProfile>,
}

/// The addresses of the variables through which the runtime's heap profile is read.
#[derive(Clone, Copy, Debug)]
pub struct HeapProfile {
    /// `runtime.mbuckets`, the head of the list of stacks.
    pub buckets: ElfAddress,
    /// `runtime.MemProfileRate`.
    pub rate: ElfAddress,
}

impl HeapProfile {
    /// The mean number of bytes between samples, unless the program sets another.
    pub const USUAL_RATE: u64 = 512 << 10;

    /// Finds the profile in a file that has not been inspected. `None` if it has none.
    pub fn in_file(file: File) -> Option<Self> {
        let file = MappedFile::new(file).ok()?;
        guarded(|| GoProgram::find(&Elf::parse(file.bytes()).ok()?)?.heap_profile)?
    }
}

/// The release that built a file, if Go did.
pub(crate) fn minor_version(elf: &Elf<'_>) -> Option<u32> {
    // A header of 32 bytes and the length of the release's name come first. That name may begin with `devel`.
    let text = elf.section(".go.buildinfo")?.get(33..)?;
    let digits = &text[memchr::memmem::find(&text[..text.len().min(64)], b"go1.")? + 4..];
    str::from_utf8(digits.get(..2)?).ok()?.parse().ok()
}

impl GoProgram {
    /// `None` if the file has no table in the format that Go has used since 1.20.
    pub(crate) fn find(elf: &Elf<'_>) -> Option<Self> {
        let relocated = elf.relocated_words();
        let magic = magic(elf.machine());
        let mut headers = elf.search(&magic, ANY_FLAGS).take(MAX_CANDIDATES);
        let place = headers.find_map(|header| find_place(elf, &relocated, header))?;
        let table = Table::new(elf.bytes(), place);
        Some(Self {
            minor_version: minor_version(elf),
            place,
            code: table.functions().next()?.code().start..table.functions().last()?.code().end,
            wrapper_id: table
                .function_named("runtime.deferreturn")
                .map(|it| it.id())
                .filter(|&id| id != 0),
            heap_profile: find_heap_profile(elf, table),
        })
    }

    /// This is 22 for Go 1.22.
    pub fn minor_version(&self) -> Option<u32> {
        self.minor_version
    }

    pub fn heap_profile(&self) -> Option<HeapProfile> {
        self.heap_profile
    }

    /// Whether the Go compiler made the code at this address, and no C compiler.
    pub(crate) fn holds(&self, address: u64) -> bool {
        self.code.contains(&address)
    }

    pub(super) fn is_wrapper(&self, id: u8) -> bool {
        self.wrapper_id == Some(id)
    }

    /// `file` must be the file in which this program was found.
    pub(super) fn table<'a>(&self, file: &'a [u8]) -> Table<'a> {
        Table::new(file, self.place)
    }
}

/// The `moduledata` begins with a pointer to the table's `header`, and one to the names in that table.
fn find_place(elf: &Elf<'_>, relocated: &HashMap<u64, u64>, header: u64) -> Option<Place> {
    let word = |address: u64| relocated.get(&address).copied().or_else(|| elf.word(address));
    let bare = Place { header: elf.file_offset(header)?.0 as usize, trees: None, text: 0 };
    let names = header.checked_add(Table::new(elf.bytes(), bare).header(NAMES)? as u64)?;
    let pointer = header.to_le_bytes();
    let relocations = relocated.iter().filter(|&(_, &to)| to == header).map(|(&at, _)| at);
    let mut candidates =
        relocations.chain(elf.search(&pointer, object::elf::PF_W)).take(MAX_CANDIDATES);
    let module = candidates.find(|&at| at < MAX_ADDRESS && word(at + 8) == Some(names))?;
    let place = Place { text: word(module + 8 * TEXT).filter(|&text| text < MAX_ADDRESS)?, ..bare };
    let with_trees = |index: u64| {
        let trees = Some(elf.file_offset(word(module + 8 * index)?)?.0 as usize);
        let functions = Table::new(elf.bytes(), Place { trees, ..place }).functions();
        let mut calls = functions
            .filter_map(|it| Some(it.inlined_at(it.first_inlined()?)))
            .take(TREES_TO_CHECK);
        calls.all(|call| call.is_some()).then_some(Place { trees, ..place })
    };
    Some(TREES.into_iter().find_map(with_trees).unwrap_or(place))
}

/// The table names no variables, so each is found in the code of a function that uses it.
fn find_heap_profile(elf: &Elf<'_>, table: Table<'_>) -> Option<HeapProfile> {
    let variables = |name: &str| {
        let code = table.function_named(name)?.code();
        let length = (code.end - code.start).min(MAX_FUNCTION_BYTES);
        Some(operands::variables(elf.bytes_from(code.start).get(..length as usize)?, code.start))
    };
    // A variable that begins as zero has no bytes in the file.
    let buckets = variables("runtime.mProf_FlushLocked")?.find(|&it| elf.word(it).is_none())?;
    let rate = variables("runtime.profilealloc")?
        .find(|&it| elf.word(it) == Some(HeapProfile::USUAL_RATE))?;
    Some(HeapProfile { buckets: ElfAddress(buckets), rate: ElfAddress(rate) })
}
