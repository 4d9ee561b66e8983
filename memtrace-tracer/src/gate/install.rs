//! Puts a gate in front of one allocator, or finds the one that is there. Every check comes before
//! any change.

use std::fs::{self, File};
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use memtrace_binary::path_of;
use memtrace_common::address::{Address, Bias};
use memtrace_gate::layout::{FILE_BYTES, NAME, TOTAL_BYTES};
use memtrace_gate::{AllocatorTable, GateImage, GatePlan};
use nix::errno::Errno;

use super::detour::Detour;
use super::installed::{Gate, is_memory_file, open_memory, open_memory_through, read};
use super::rewrite::{Edit, Rewrite};
use super::{calls, room};
use crate::model::Pid;
use crate::target::arch::has_shadow_stack;
use crate::target::borrow::Lender;
use crate::target::seccomp::{Filters, SystemCall};
use crate::target::{Process, open_regular};

/// A process may take the gate's address first, as one that is starting threads often does.
const MAPPING_ATTEMPTS: u32 = 8;

/// How the calls of an allocator are to reach its gate.
#[derive(Clone, Copy)]
pub(crate) enum Plan<'a> {
    /// They come through patches in the code of a library that has been moved so far.
    Patches(&'a GatePlan, Bias),
    /// They come through CPython's pointers. Requests for more than `largest` bytes are left to `malloc`.
    Tables { tables: [AllocatorTable; 2], largest: Option<u32> },
}

impl Plan<'_> {
    fn build(self, gate: Address) -> Option<GateImage> {
        match self {
            Self::Patches(plan, bias) => GateImage::build(plan, bias, gate),
            Self::Tables { tables, largest } => GateImage::for_tables(&tables, largest, gate),
        }
    }
}

/// One allocator, as it lies in the process that is to get a gate.
pub(crate) struct Placement<'a> {
    pub(crate) process: &'a Process,
    pub(crate) plan: Plan<'a>,
    pub(crate) code: Range<Address>,
    /// Executable memory of the process that nothing uses, where a borrowed thread can run.
    pub(crate) unused_text: Vec<Range<Address>>,
    /// These edits take out the breakpoints of our own direct probes, in the same step as the gate's
    /// patches go in.
    pub(crate) breakpoints: Vec<Edit>,
}

impl Placement<'_> {
    /// The gate that is in front of the allocator already, whoever put it there.
    pub(crate) fn find(&self) -> Result<Option<Gate>> {
        let whole = self.mapped()?.filter(|(gate, image)| {
            gate.changes().len() == image.patches.len() + image.redirects.len()
        });
        whole.map(|(gate, image)| self.check_code(gate.memory(), &image).map(|()| gate)).transpose()
    }

    /// Fails as [`Self::install`] would, and changes nothing.
    pub(crate) fn check(&self, lender: Lender<'_>) -> Result<()> {
        let (address, image) = match self.mapped()? {
            Some((gate, image)) => (gate.range().start, image),
            None => self.place(false)?,
        };
        let calls = [mapping_calls(address), self.check_process(&image, lender)?].concat();
        Detour::check_room(&open_memory(self.process)?, &self.unused_text()?)?;
        lender.lend(self.process, move |thread| {
            let filters = Filters::of(thread)?;
            calls.iter().try_for_each(|call| filters.check(call))
        })
    }

    /// Puts the gate in. `prepare` is called when the gate lies in the process, and nothing leads there
    /// yet.
    pub(crate) fn install<T>(
        &self,
        lender: Lender<'_>,
        prepare: impl FnOnce(&Gate) -> Result<T>,
    ) -> Result<(Gate, T)> {
        let (mut gate, image) = match self.mapped()? {
            Some((gate, image)) => self.check_process(&image, lender).map(|_| (gate, image))?,
            None => self.map(lender)?,
        };
        ensure!(gate.attend(self.process)?, "another memtrace is tracing it through a gate");
        gate.reset()?;
        let prepared = prepare(&gate)?;
        if let Plan::Tables { .. } = self.plan {
            return gate.redirect().map(|()| (gate, prepared));
        }
        self.check_code(gate.memory(), &image)?;
        let rewrite = Rewrite::plan(self.process, self.edits(&image))?;
        match lender {
            Lender::Held(_) => lender.lend(self.process, move |thread| {
                rewrite.write_in_place(&open_memory_through(thread)?)
            })?,
            Lender::Seize { .. } => gate.rewrite(rewrite, self.process, lender)?,
        }
        Ok((gate, prepared))
    }

    /// The gate that this version of memtrace has mapped for the allocator, patched in or not.
    fn mapped(&self) -> Result<Option<(Gate, GateImage)>> {
        Ok(Gate::all_in(self.process)?.into_iter().find_map(|gate| {
            let image = self.plan.build(gate.range().start)?;
            (image.file == gate.contents()).then_some((gate, image))
        }))
    }

    fn place(&self, is_contested: bool) -> Result<(Address, GateImage)> {
        let address = room::vacancy(self.process, &self.code, is_contested)?;
        let image = self.plan.build(address);
        Ok((address, image.context("the nearest free address is too far from its allocator")?))
    }

    fn edits(&self, image: &GateImage) -> Vec<Edit> {
        let pads = image.pads.iter().map(|(address, jump)| Edit::new(*address, jump));
        let patches = image.patches.iter().map(|patch| Edit::new(patch.address, patch.jump()));
        self.breakpoints.iter().cloned().chain(pads).chain(patches).collect()
    }

    /// Returns the system calls that the patches will take.
    fn check_process(&self, image: &GateImage, lender: Lender<'_>) -> Result<Vec<SystemCall>> {
        ensure!(!has_shadow_stack(self.process)?, "it runs with a shadow stack");
        if let Plan::Tables { .. } = self.plan {
            return room::check(self.process, 0).map(|()| Vec::new());
        }
        self.check_code(&open_memory(self.process)?, image)?;
        let rewrite = Rewrite::plan(self.process, self.edits(image))?;
        room::check(self.process, rewrite.bytes())?;
        Ok(if matches!(lender, Lender::Held(_)) { Vec::new() } else { rewrite.calls() })
    }

    /// Another tool that restored its breakpoint over our jump would leave half an instruction.
    fn check_code(&self, memory: &File, image: &GateImage) -> Result<()> {
        for ((entry, original), patch) in image.prologues.iter().zip(&image.patches) {
            let (mut found, mut patched) =
                (read(memory, *entry, original.len())?, original.clone());
            Edit::new(patch.address, patch.jump()).apply(&mut patched, *entry);
            if found != patched {
                self.breakpoints.iter().for_each(|edit| edit.apply(&mut found, *entry));
                ensure!(
                    found == *original,
                    "its allocator's code differs from the file: another tool or another memtrace is probing it"
                );
            }
        }
        Ok(())
    }

    fn unused_text(&self) -> Result<Vec<Range<Address>>> {
        let mappings = self.process.mappings()?;
        let is_code = |text: &&Range<Address>| {
            mappings.iter().any(|it| it.is_executable && it.range.contains(&text.start))
        };
        Ok(self.unused_text.iter().filter(is_code).cloned().collect())
    }

    fn map(&self, lender: Lender<'_>) -> Result<(Gate, GateImage)> {
        let mut attempt = 1;
        loop {
            let (address, image) = self.place(attempt > 1)?;
            let calls = [mapping_calls(address), self.check_process(&image, lender)?].concat();
            let (unused, contents) = (self.unused_text()?, image.file.clone());
            let outcome = lender.lend(self.process, move |thread| {
                let filters = Filters::of(thread)?;
                calls.iter().try_for_each(|call| filters.check(call))?;
                Detour::take(
                    thread,
                    &open_memory_through(thread)?,
                    &unused,
                    NAME.to_bytes(),
                    |detour| map_gate(detour, thread, address, &contents),
                )
            });
            match outcome {
                Ok(()) => return self.mapped()?.context("it has unmapped its gate"),
                Err(error)
                    if attempt < MAPPING_ATTEMPTS
                        && error.downcast_ref() == Some(&Errno::EEXIST) =>
                {
                    attempt += 1
                }
                Err(error) => return Err(error),
            }
        }
    }
}

fn mapping_calls(gate: Address) -> Vec<SystemCall> {
    let own = [
        calls::create_file(gate),
        calls::map_data(gate, TOTAL_BYTES),
        calls::map_code(gate, FILE_BYTES, 3),
    ];
    own.into_iter().chain(Detour::calls_on_the_way_home()).collect()
}

/// The file comes last and is mapped full, so that whatever has the gate's name is a whole gate.
fn map_gate(detour: &Detour, thread: Pid, gate: Address, contents: &[u8]) -> Result<()> {
    detour.call(calls::map_data(gate, TOTAL_BYTES))?;
    let mapped = detour.map_new_file(calls::create_file(detour.name()), |descriptor| {
        fill(&format!("/proc/{thread}/fd/{descriptor}"), contents)?;
        Ok(calls::map_code(gate, FILE_BYTES, descriptor))
    });
    mapped.inspect_err(|_| _ = detour.call(calls::unmap(gate, TOTAL_BYTES)))
}

/// Another thread could have put any file at the descriptor, and only a memory file is ours to write.
fn fill(link: &str, contents: &[u8]) -> Result<()> {
    let file = open_regular(link.as_ref())?;
    ensure!(is_memory_file(&file) && file.metadata()?.len() == 0, "its gate is no new memory file");
    Ok(fs::write(path_of(&file), contents)?)
}
