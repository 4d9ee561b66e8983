//! The programs and libraries that a process has loaded: where their variables lie, and what they export.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use memtrace_binary::{DebugSearch, Outline, Stamp, Variables};
use memtrace_common::address::{Bias, ElfAddress};

use super::pagemap::PRESENT;
use super::pages::{MAX_ADDRESS, Pages};
use crate::model::Mapping;
use crate::runtime::variable_prefixes;
use crate::target::{Process, Region, TargetMemory, page_bytes};

/// The images of a process past this many are left as plain files.
const MAX_IMAGES: usize = 2048;
/// The cache is emptied when it has this many files.
const MAX_OUTLINES: usize = 4096;
/// PostgreSQL exports the root of its pools under this name.
pub(super) const TOP_MEMORY_CONTEXT: &str = "TopMemoryContext";

/// The files that have been read, which many processes share. One that is no ELF file has `None`.
#[derive(Default)]
pub(super) struct Outlines(HashMap<Stamp, Option<Arc<Outline>>>);

#[derive(Clone)]
pub(super) struct Image {
    pub(super) name: String,
    /// Whether this is the process's executable.
    pub(super) is_program: bool,
    /// Where its variables lie.
    pub(super) data: Vec<Range<u64>>,
    /// All the mappings of the file.
    mappings: Vec<Mapping>,
    outline: Arc<Outline>,
    bias: Bias,
}

/// Whether a file of this name may hold CPython.
pub(super) fn may_be_python(name: &str) -> bool {
    name.contains("python")
}

impl Outlines {
    fn read(&mut self, file: File, name: &str, is_program: bool) -> Option<Arc<Outline>> {
        if self.0.len() >= MAX_OUTLINES {
            self.0.clear();
        }
        let outline = self.0.entry(Stamp::of(&file).ok()?).or_insert_with(|| {
            // Only these are worth a pass over their symbols.
            let mut prefixes = Vec::new();
            if is_program || name == "libjvm.so" {
                prefixes = [variable_prefixes(), vec![TOP_MEMORY_CONTEXT]].concat();
            }
            let may_allocate = is_program || name.contains("alloc");
            Outline::read(file, name, &prefixes, may_allocate).ok().map(Arc::new)
        });
        outline.clone()
    }

    pub(super) fn images_of(&mut self, process: &Process, regions: &[Region]) -> Vec<Image> {
        let (Ok(root), program) = (process.root(), process.executable().unwrap_or_default()) else {
            return Vec::new();
        };
        let files: Vec<&Region> = regions.iter().filter(|it| !it.is_anonymous()).collect();
        let is_same_file =
            |a: &&Region, b: &&Region| (a.device, a.mapping.inode) == (b.device, b.mapping.inode);
        let loaded = files.chunk_by(is_same_file).filter(|run| {
            run[0].mapping.offset.0 == 0 && run.iter().any(|it| it.mapping.is_executable)
        });
        let image = |run: &[&Region]| {
            let first = &run[0].mapping;
            let name = first.path.file_name()?.to_string_lossy().into_owned();
            let is_program = first.path == program;
            let stamp = std::fs::metadata(process.link_to(first)).map(|it| Stamp::from(&it));
            let outline = match stamp.ok().and_then(|stamp| self.0.get(&stamp)) {
                Some(known) => known.clone()?,
                None => self.read(process.open_mapped(first, &root).ok()?, &name, is_program)?,
            };
            let bias = outline.bias(first.range.start);
            let data = outline.data().map(|it| bias.apply(it.start).0..bias.apply(it.end).0);
            let data = data.filter(|it| !it.is_empty() && it.end < MAX_ADDRESS).collect();
            let mappings = run.iter().map(|region| region.mapping.clone()).collect();
            Some(Image { name, is_program, data, mappings, outline, bias })
        };
        loaded.take(MAX_IMAGES).filter_map(image).collect()
    }
}

impl Image {
    pub(super) fn allocators(&self) -> &[&'static str] {
        self.outline.allocators()
    }

    /// This is 22 for a program that Go 1.22 has built.
    pub(super) fn go_version(&self) -> Option<u32> {
        self.outline.go_version()
    }

    /// The addresses of the exported variables that a survey looks for.
    pub(super) fn variables(&self) -> HashMap<String, u64> {
        let variables = self.outline.variables().iter();
        variables.map(|(name, &address)| (name.clone(), self.bias.apply(address).0)).collect()
    }

    /// The names of all its variables that have symbols.
    pub(super) fn all_variables(
        &self,
        process: &Process,
        search: &DebugSearch,
    ) -> Option<Variables> {
        let first = self.mappings.first()?;
        Variables::read(
            process.open_mapped(first, &process.root().ok()?).ok()?,
            &first.path,
            search,
        )
    }

    /// One of its addresses, as the file counts it.
    pub(super) fn in_file(&self, address: u64) -> ElfAddress {
        ElfAddress(address.wrapping_sub(self.bias.0))
    }

    pub(super) fn mappings(&self) -> &[Mapping] {
        &self.mappings
    }

    /// Whether `address` lies among the file's code and constants, which the process cannot have changed.
    pub(super) fn is_constant(&self, address: u64) -> bool {
        let holds = |it: &Mapping| (it.range.start.0..it.range.end.0).contains(&address);
        self.mappings.iter().any(|mapping| !mapping.is_writable && holds(mapping))
    }

    /// A reader of the process that takes this file's pages from the file if they are not resident.
    /// Names and tables of constants lie in pages that the process itself may never have touched.
    pub(super) fn reader(&self, process: &Process, pages: &Pages) -> Option<TargetMemory> {
        let file = process.open_mapped(self.mappings.first()?, &process.root().ok()?).ok()?;
        let (memory, pagemap) =
            (pages.file().try_clone().ok()?, pages.map().file().try_clone().ok()?);
        let mappings = self.mappings.clone();
        Some(TargetMemory::through(move |bytes: &mut [u8], address: u64| {
            let mut entry = [0; 8];
            pagemap.read_exact_at(&mut entry, address / page_bytes() * 8).ok()?;
            if u64::from_ne_bytes(entry) & PRESENT != 0 {
                return memory.read_exact_at(bytes, address).ok();
            }
            let mapping =
                mappings.iter().find(|it| (it.range.start.0..it.range.end.0).contains(&address))?;
            file.read_at(bytes, mapping.offset.0 + (address - mapping.range.start.0)).ok().map(drop)
        }))
    }
}
