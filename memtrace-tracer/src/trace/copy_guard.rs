//! Saves a process that moves its own code to other memory, as huge-page loaders do.
//!
//! The copy has the breakpoints of our direct probes, and they would kill the process there. The
//! kernel's program stops the process as soon as the copy is in place, and this takes them out.

use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::Result;

use crate::gate::{Edit, holds, open_memory_through};
use crate::kernel::TraceSlot;
use crate::model::Pid;
use crate::target::arch::BREAKPOINT;
use crate::target::borrow::{Lender, as_debugger_of};
use crate::target::{Hold, Process};

/// A file with direct probes.
#[derive(PartialEq)]
pub(super) struct Probed {
    pub(super) name: String,
    pub(super) inode: u64,
    /// These edits take its breakpoints out.
    pub(super) edits: Vec<Edit>,
}

/// Who writes to the copy. Some kernels, such as Debian 13's, let only a thread's debugger write to its code.
#[derive(Clone, Copy)]
pub(super) enum Writer<'a> {
    /// This thread does, and becomes the debugger if it must.
    Debugger,
    /// A launched process has a debugger already, which holds it before the stop takes effect.
    Holder(&'a Hold),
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
    pub(super) fn repair(&self, process: &Process, writer: Writer<'_>) -> Result<Vec<String>> {
        if !self.slot.take_repair() {
            return Ok(Vec::new());
        }
        let moved = self.copied_edits(process).and_then(|(moved, edits)| {
            let write = move |thread: Pid| take_out_breakpoints(&edits, thread);
            let thread = process.thread();
            match writer {
                Writer::Holder(hold) => Lender::Held(hold).lend(process, write),
                Writer::Debugger => {
                    write(thread).or_else(|_| as_debugger_of(thread, || write(thread)))
                }
            }
            .map(|()| moved)
        });
        match writer {
            Writer::Holder(hold) => hold.swallow_signal(),
            Writer::Debugger => process.resume()?,
        }
        moved
    }

    /// The names of the files whose code has been copied, and the edits that lie in the copies.
    fn copied_edits(&self, process: &Process) -> Result<(Vec<String>, Vec<Edit>)> {
        let (mappings, mut moved, mut copied) = (process.mappings()?, Vec::new(), Vec::new());
        for Probed { name, inode, edits } in &self.files {
            let is_copied = |edit: &&Edit| {
                let mapping = mappings.iter().find(|mapping| mapping.range.contains(&edit.address));
                mapping.is_some_and(|mapping| mapping.inode != *inode)
            };
            let before = copied.len();
            copied.extend(edits.iter().filter(is_copied).cloned());
            moved.extend((copied.len() > before).then(|| name.clone()));
        }
        Ok((moved, copied))
    }
}

fn take_out_breakpoints(edits: &[Edit], thread: Pid) -> Result<()> {
    let memory = open_memory_through(thread)?;
    let mut present = edits.iter().filter(|edit| holds(&memory, edit.address, &BREAKPOINT));
    Ok(present.try_for_each(|edit| memory.write_all_at(&edit.bytes, edit.address.0))?)
}
