//! Saves a process that moves its own code to other memory, as huge-page loaders do.
//!
//! The copy has the breakpoints of our direct probes, and they would kill the process there. The
//! kernel's program stops the process as soon as the copy is in place, and this takes them out.

use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::Result;

use crate::gate::{Edit, holds, open_memory};
use crate::kernel::TraceSlot;
use crate::target::Process;
use crate::target::arch::BREAKPOINT;
use crate::target::borrow::as_debugger_of;

/// A file with direct probes.
#[derive(PartialEq)]
pub(super) struct Probed {
    pub(super) name: String,
    pub(super) inode: u64,
    /// These edits take its breakpoints out.
    pub(super) edits: Vec<Edit>,
}

pub(super) struct CopyGuard {
    files: Vec<Probed>,
    slot: Arc<TraceSlot>,
}

impl CopyGuard {
    pub(super) fn new(slot: Arc<TraceSlot>) -> Self {
        Self { files: Vec::new(), slot }
    }

    /// Guards these files, and no others.
    pub(super) fn guard(&mut self, files: Vec<Probed>) {
        // A loader may map empty memory over a file first, and copy the code into that only later.
        let is_kept = self.slot.is_overlaid();
        self.files.retain(|old| is_kept && !files.contains(old));
        self.files.splice(..0, files);
        self.slot.guard_code(self.files.iter().filter_map(|Probed { edits, .. }| {
            let addresses = edits.iter().map(|edit| edit.address);
            Some(addresses.clone().min()?..addresses.max()? + 1)
        }));
    }

    /// Guards nothing until the next call of [`Self::guard`].
    pub(super) fn suspend(&self) {
        self.slot.guard_code(std::iter::empty());
    }

    /// If the process has been stopped for a copy, repairs that and lets it go on. Returns the files whose
    /// code has moved.
    pub(super) fn repair(&self, process: &Process) -> Result<Vec<String>> {
        if !self.slot.take_repair() {
            return Ok(Vec::new());
        }
        // Some kernels let only a debugger write to code.
        let repair = || self.take_out_breakpoints(process);
        let moved = repair().or_else(|_| as_debugger_of(process.thread(), repair));
        process.resume()?;
        moved
    }

    fn take_out_breakpoints(&self, process: &Process) -> Result<Vec<String>> {
        let (memory, mappings, mut moved) =
            (open_memory(process)?, process.mappings()?, Vec::new());
        for Probed { name, inode, edits } in &self.files {
            let is_copied = |edit: &&Edit| {
                let mapping = mappings.iter().find(|mapping| mapping.range.contains(&edit.address));
                mapping.is_some_and(|mapping| mapping.inode != *inode)
            };
            let copied: Vec<&Edit> = edits.iter().filter(is_copied).collect();
            moved.extend((!copied.is_empty()).then(|| name.clone()));
            for edit in copied.into_iter().filter(|edit| holds(&memory, edit.address, &BREAKPOINT))
            {
                memory.write_all_at(&edit.bytes, edit.address.0)?;
            }
        }
        Ok(moved)
    }
}
