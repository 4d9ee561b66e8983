//! One ELF file, as every process that maps it sees it.

use std::collections::HashMap;
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use memtrace_common::address::{Address, Bias, ElfAddress, FileOffset};
use memtrace_common::arch::Rule;

use crate::allocators::{BlindSpot, Declaration, ProbePlan, unnamed_allocator};
use crate::debug_search::{DebugSearch, Places};
use crate::eh_frame::UnwindTable;
use crate::elf::{ANY_FLAGS, Elf, Segment};
use crate::file::{MappedFile, Stamp};
use crate::go::{self, GoProgram};
use crate::linked_files::LinkedFiles;
use crate::machine::Machine;
use crate::python::Interpreter;
use crate::symbol_file::SymbolFile;
use crate::truncation::guarded;
use crate::{arch, debug_file, eh_frame};

/// V8 exports constants for debuggers, and this is one of them.
pub const V8_MARK: &str = "v8dbg_SmiTagMask";

/// Two files with equal `Contents` give the same binary. This is never an inode alone: `cp` over a
/// file keeps its inode, and probes would land in the wrong code.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Contents {
    source: Source,
    name: String,
    has_debug_file: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Source {
    BuildId { id: String, size: usize },
    Unidentified(Stamp),
}

/// An ELF file whose headers have been read, which is quick. [`Binary::new`] does the slow rest.
pub struct Inspection {
    file: MappedFile,
    debug_file: Option<MappedFile>,
    places: Places,
    contents: Contents,
}

impl Inspection {
    /// Begins with `file`, which the target has at `path`. `None` if it is no ELF file.
    pub fn begin(file: File, path: &Path, search: &DebugSearch) -> Result<Option<Self>> {
        let file = MappedFile::new(file)?;
        let places = Places::new(search, path);
        let read_headers = || {
            if !file.bytes().starts_with(&object::elf::ELFMAG) {
                return Ok(None);
            }
            let elf = Elf::parse(file.bytes())?;
            elf.check_limits()?;
            let source = match elf.build_id() {
                Some(id) => Source::BuildId { id, size: file.bytes().len() },
                None => Source::Unidentified(file.stamp()),
            };
            anyhow::Ok(Some((source, debug_file::find(&elf, &places))))
        };
        Ok(guarded(read_headers).context("it is damaged")??.map(|(source, debug_file)| {
            let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
            let contents = Contents { source, name, has_debug_file: debug_file.is_some() };
            Self { file, debug_file, places, contents }
        }))
    }

    pub fn contents(&self) -> &Contents {
        &self.contents
    }
}

/// What to look for in every file, beside its unwind table and the allocators of the catalog.
#[derive(Default)]
pub struct Interests {
    /// The addresses of the exported variables whose names begin with one of these are kept.
    pub variable_prefixes: Vec<&'static str>,
    pub declarations: Vec<Declaration>,
    /// The file is read only to name addresses, so it may hold the code of another processor.
    pub names_only: bool,
}

pub struct Binary {
    fingerprint: u64,
    machine: Machine,
    name: String,
    build_id: Option<String>,
    /// The files in which names may be found, best first.
    symbol_files: Vec<SymbolFile>,
    /// The index among those of the file that is mapped.
    own_file: usize,
    linked_files: LinkedFiles,
    plan: ProbePlan,
    go: Option<GoProgram>,
    python: Option<Interpreter>,
    is_stripped: bool,
    blind_spot: Option<BlindSpot>,
    variables: HashMap<String, ElfAddress>,
    /// The segments of code.
    segments: Vec<Segment>,
    all_segments: Vec<Segment>,
    /// The rows ascend from address 0, and each holds until the next.
    rows: Vec<(u64, Rule)>,
}

impl Binary {
    /// Compiles the file's unwind table and plans its probes, which can take seconds.
    pub fn new(inspection: &Inspection, interests: &Interests) -> Result<Self> {
        guarded(|| Self::read(inspection, interests)).context("it is damaged")?
    }

    fn read(inspection: &Inspection, interests: &Interests) -> Result<Self> {
        let Interests { variable_prefixes, declarations, names_only } = interests;
        let Inspection { file, debug_file, places, contents } = inspection;
        let (elf, name) = (Elf::parse(file.bytes())?, contents.name.clone());
        let machine = elf.machine();
        ensure!(machine == arch::MACHINE || *names_only, "it is {machine} code");
        let mini_debug_info = debug_file::mini_debug_info(&elf);
        let files: Vec<_> = debug_file.iter().chain([file]).chain(&mini_debug_info).collect();
        let parsed: Vec<_> =
            files.iter().filter_map(|file| Elf::parse(file.bytes()).ok()).collect();
        let mut functions: Vec<_> = parsed.iter().flat_map(Elf::functions).collect();

        let is_go = elf.section(".go.buildinfo").or(elf.section(".gopclntab")).is_some();
        let go = is_go.then(|| GoProgram::find(&elf)).flatten();
        let go_rules = go.as_ref().map(|program| go::rules(&elf, program)).unwrap_or_default();
        let has_v8 = elf.variables().any(|(name, _)| name == V8_MARK.as_bytes());
        // Go and V8's builtins move the stack pointer in ways that their instructions do not show, and both
        // keep frame pointers.
        let table = match machine == arch::MACHINE {
            true => eh_frame::compile(&elf, &functions, go_rules, !is_go && !has_v8),
            false => UnwindTable::default(),
        };
        // Go's runtime moves stacks, and dies at a return address that a probe has replaced. Each of its
        // functions has a package in its name, which tells them even without their table.
        functions.retain(|it| {
            !go.as_ref().map_or(is_go && it.name.contains(&b'.'), |go| go.holds(it.address))
        });
        let plan = ProbePlan::new(&elf, &name, &functions, &table.boundaries, declarations);
        let unnamed = || unnamed_allocator(&elf, &name, &functions, plan.allocators());
        let is_unreadable_go = is_go && go.as_ref().and_then(GoProgram::heap_profile).is_none();
        let blind_spot =
            if is_unreadable_go { Some(BlindSpot::Go) } else { plan.blind_spot().or_else(unnamed) };
        let is_wanted = |name: &[u8]| {
            variable_prefixes.iter().any(|prefix| name.starts_with(prefix.as_bytes()))
        };
        let variables = elf.variables().filter(|(name, _)| is_wanted(name));
        let symbol_files: Vec<_> =
            files.iter().copied().map(SymbolFile::new).collect::<Result<_>>()?;
        let mut hasher = DefaultHasher::new();
        contents.hash(&mut hasher);
        Ok(Self {
            fingerprint: hasher.finish(),
            machine,
            build_id: elf.build_id(),
            is_stripped: parsed.iter().all(|elf| elf.section(".symtab").is_none()),
            linked_files: LinkedFiles::find(places, &symbol_files),
            symbol_files,
            own_file: usize::from(debug_file.is_some()),
            go,
            python: Interpreter::find(&elf, &functions, &table.boundaries),
            blind_spot,
            variables: variables
                .map(|(name, at)| (String::from_utf8_lossy(name).into_owned(), ElfAddress(at)))
                .collect(),
            segments: elf.code_segments(),
            all_segments: elf.segments(object::elf::PT_LOAD, ANY_FLAGS).collect(),
            rows: table.rows,
            plan,
            name,
        })
    }

    /// A hash of the [`Contents`], which stays the same when the file is inspected again.
    pub fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    pub fn machine(&self) -> Machine {
        self.machine
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn build_id(&self) -> Option<&str> {
        self.build_id.as_deref()
    }

    pub fn plan(&self) -> &ProbePlan {
        &self.plan
    }

    pub fn go(&self) -> Option<&GoProgram> {
        self.go.as_ref()
    }

    pub fn python(&self) -> Option<&Interpreter> {
        self.python.as_ref()
    }

    /// `None` once the file has been overwritten.
    pub(crate) fn map(&self) -> Option<MappedFile> {
        self.symbol_files[self.own_file].map()
    }

    /// Whether only the exported functions have names.
    pub fn is_stripped(&self) -> bool {
        self.is_stripped
    }

    pub fn has_dwarf(&self) -> bool {
        self.symbol_files.iter().any(SymbolFile::has_dwarf)
    }

    /// Whether the files that hold its names are still as they were when it was inspected.
    pub fn is_intact(&self) -> bool {
        self.symbol_files.iter().all(|file| file.path().is_some())
    }

    pub(crate) fn symbol_files(&self) -> &[SymbolFile] {
        &self.symbol_files
    }

    pub(crate) fn linked_files(&self) -> &LinkedFiles {
        &self.linked_files
    }

    pub fn blind_spot(&self) -> Option<&BlindSpot> {
        self.blind_spot.as_ref()
    }

    /// The exported variables that were asked for, by name.
    pub fn variables(&self) -> &HashMap<String, ElfAddress> {
        &self.variables
    }

    /// How far the file was moved, given that `range` maps it from `offset` on. `None` if that part
    /// of the file holds no code.
    pub fn bias(&self, range: &Range<Address>, offset: FileOffset) -> Option<Bias> {
        biases(&self.segments, range, offset).next()
    }

    /// How far the file may have been moved, given a mapping of any part of it. Two segments can share
    /// a page of the file, so there may be several answers.
    pub fn possible_biases(&self, range: &Range<Address>, offset: FileOffset) -> Vec<Bias> {
        biases(&self.all_segments, range, offset).collect()
    }

    /// Where in the file the code at this address lies.
    pub fn offset_of(&self, ElfAddress(address): ElfAddress) -> Option<FileOffset> {
        let segment = self.segments.iter().find(|it| address.wrapping_sub(it.address) < it.size)?;
        Some(FileOffset(segment.offset + (address - segment.address)))
    }

    /// Where each segment of code lies.
    pub fn code(&self) -> impl Iterator<Item = Range<ElfAddress>> {
        self.segments.iter().map(|it| ElfAddress(it.address)..ElfAddress(it.address + it.size))
    }

    /// The address of the code that lies at this place in the file.
    pub fn address_of(&self, FileOffset(offset): FileOffset) -> Option<ElfAddress> {
        let segment = self.segments.iter().find(|it| offset.wrapping_sub(it.offset) < it.size)?;
        Some(ElfAddress(segment.address + (offset - segment.offset)))
    }

    pub fn rule(&self, ElfAddress(address): ElfAddress) -> Rule {
        let after = self.rows.partition_point(|&(start, _)| start <= address);
        after.checked_sub(1).map_or(Rule::UNKNOWN, |row| self.rows[row].1)
    }

    /// The unwind table, in ascending order from address 0.
    pub fn rules(&self) -> impl ExactSizeIterator<Item = (ElfAddress, Rule)> {
        self.rows.iter().map(|&(address, rule)| (ElfAddress(address), rule))
    }
}

/// The bias that each of the segments gives which `range` maps a part of, from `offset` on.
fn biases(
    segments: &[Segment],
    range: &Range<Address>,
    FileOffset(offset): FileOffset,
) -> impl Iterator<Item = Bias> {
    let (file_start, end) =
        (range.start.0.wrapping_sub(offset), offset.saturating_add(range.end - range.start));
    let mapped = segments.iter().filter(move |it| it.offset < end && offset < it.offset + it.size);
    mapped.map(move |it| Bias(file_start.wrapping_sub(it.address.wrapping_sub(it.offset))))
}
