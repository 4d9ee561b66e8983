//! What tracing needs to know of an ELF file: its unwind table, its allocator and its debug files.

mod allocators;
mod blueprint;
mod cache;
mod debug_file;
mod eh_frame;
mod elf;
mod plan;
mod recognize;
mod truncation;
mod x86_64;

use std::collections::HashMap;
use std::ops::Range;

use anyhow::Result;
use memtrace_common::unwind::{ModuleId, Rule};

pub(crate) use self::cache::Modules;
pub(crate) use self::debug_file::SymbolFile;
use self::elf::{Elf, Segment};
pub(crate) use self::elf::{Image, Stamp};
pub(crate) use self::plan::Plan;
pub(crate) use self::truncation::survive_truncated_files;
use crate::runtime;

/// One ELF file, shared by every process that maps it.
pub(crate) struct Module {
    pub(crate) id: ModuleId,
    pub(crate) name: String,
    pub(crate) build_id: Option<String>,
    /// Where names may be found, best first. They are held open, and so outlast their paths.
    pub(crate) symbol_files: Vec<SymbolFile>,
    pub(crate) plan: Plan,
    pub(crate) is_stripped: bool,
    /// Why this file may hold memory that no probe sees.
    pub(crate) blind_spot: Option<BlindSpot>,
    /// Those by which a runtime describes itself.
    pub(crate) variables: HashMap<String, u64>,
    segments: Vec<Segment>,
    /// Ascending from address 0. Each holds until the next.
    rows: Vec<(u64, Rule)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BlindSpot {
    Go,
    /// The allocator is linked in, and its symbols have been stripped.
    Stripped(&'static str),
}

impl Module {
    fn inspect(
        id: ModuleId,
        name: String,
        image: &Image,
        debug_file: Option<Image>,
    ) -> Result<Self> {
        let elf = image.parse()?;
        let images: Vec<&Image> = debug_file.iter().chain([image]).collect();
        let mini_debug_info = debug_file::mini_debug_info(&elf);
        let images: Vec<&Image> = images.into_iter().chain(&mini_debug_info).collect();
        let parsed: Vec<Elf<'_>> = images.iter().filter_map(|image| image.parse().ok()).collect();
        let functions: Vec<_> = parsed.iter().flat_map(Elf::functions).collect();

        let mut table = eh_frame::compile(&elf);
        table.boundaries.extend(functions.iter().map(|function| function.address));
        let is_go = elf.section(".go.buildinfo").or(elf.section(".gopclntab")).is_some();
        // Go switches stacks in ways that its instructions do not show, and keeps frame pointers.
        table.fill_gaps(&elf, !is_go);
        let plan = Plan::new(&elf, &name, &functions, &table.boundaries);
        // memtrace holds every allocator's marks, and none of their code.
        let constants = elf.section(".rodata").filter(|_| !name.starts_with("memtrace"));
        let stripped = || allocators::stripped_allocator(constants?, &plan.allocators);
        Ok(Self {
            id,
            build_id: elf.build_id(),
            is_stripped: parsed.iter().all(|elf| elf.section(".symtab").is_none()),
            symbol_files: images.into_iter().map(SymbolFile::new).collect::<Result<_>>()?,
            blind_spot: if is_go {
                Some(BlindSpot::Go)
            } else {
                stripped().map(BlindSpot::Stripped)
            },
            variables: elf
                .variables()
                .filter(|(name, _)| runtime::reads_variable(name))
                .map(|(name, address)| (name.to_owned(), address))
                .collect(),
            segments: elf.code_segments(),
            rows: table.rows,
            plan,
            name,
        })
    }

    /// How far the file was moved, given that `range` maps it from `file_offset` on.
    pub(crate) fn bias(&self, range: &Range<u64>, file_offset: u64) -> Option<u64> {
        let mapped_end = file_offset.saturating_add(range.end - range.start);
        let segment = (self.segments.iter()).find(|segment| {
            segment.offset < mapped_end && file_offset < segment.offset + segment.size
        })?;
        Some(
            range
                .start
                .wrapping_sub(file_offset)
                .wrapping_sub(segment.address.wrapping_sub(segment.offset)),
        )
    }

    /// The rest of the last page of its code, which is executable and holds nothing.
    pub(crate) fn slack(&self, bias: u64) -> impl Iterator<Item = Range<u64>> {
        let ends = self
            .segments
            .iter()
            .map(move |segment| bias.wrapping_add(segment.address + segment.size));
        ends.filter_map(|end| Some(end..end.checked_next_multiple_of(4096)?))
    }

    pub(crate) fn rule(&self, address: u64) -> Rule {
        let after = self.rows.partition_point(|&(start, _)| start <= address);
        after.checked_sub(1).map_or(Rule::UNKNOWN, |row| self.rows[row].1)
    }
}

#[cfg(feature = "fuzz")]
pub(crate) fn fuzz(file: std::fs::File) -> Option<()> {
    let image = Image::map(file).ok()?;
    image.parse().ok()?.check_limits().ok()?;
    let module = Module::inspect(ModuleId(1), "libc.so.6".to_owned(), &image, None).ok()?;
    module.plan.sites(false);
    module.plan.blueprint?.ok()?.build(0x7f00_0000_0000, 0x7f00_1000_0000).map(drop)
}
