//! Changes a process's code while its threads go on running it.
//!
//! A thread could fetch an instruction that is half written. So the changes go into a second mapping
//! of the same part of the file, which nobody runs, and one `mremap` puts that in place. The kernel
//! does so under the lock of the address space, and every thread sees all of the changes or none.
//!
//! `memtrace-gate/src/arch/aarch64/stub.rs` argues why this also keeps arm64's rules for changing code.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use memtrace_common::address::Address;
use procfs_core::FromRead;
use procfs_core::process::{MemoryMaps, MemoryPageFlags, PageInfo, VmFlags};

use super::calls;
use super::detour::Detour;
use super::stops::Stalled;
use crate::model::{Mapping, Pid};
use crate::target::seccomp::SystemCall;
use crate::target::{Process, page_bytes};

/// Bytes that are to stand at an address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Edit {
    pub(crate) address: Address,
    pub(crate) bytes: Vec<u8>,
}

impl Edit {
    pub(crate) fn new(address: Address, bytes: &[u8]) -> Self {
        Self { address, bytes: bytes.to_vec() }
    }

    /// Applies as much of the edit as lies in `code`, which is a copy of the memory from `start` on.
    pub(super) fn apply(&self, code: &mut [u8], start: Address) {
        for (address, &byte) in (self.address.0..).zip(&self.bytes) {
            if let Some(place) = code.get_mut(address.wrapping_sub(start.0) as usize) {
                *place = byte;
            }
        }
    }

    fn pages(&self) -> [u64; 2] {
        let last = self.address.0 + self.bytes.len().max(1) as u64 - 1;
        [self.address.0, last].map(|address| address - address % page_bytes())
    }
}

/// Edits to one file's code, and all that must be known of the process before a thread is borrowed.
pub(super) struct Rewrite {
    edits: Vec<Edit>,
    /// The whole pages from the first edit to the last.
    span: Range<Address>,
    /// The file's mappings that begin no later than the span, last first. There are none if the process
    /// has moved the code to anonymous memory, which is then copied whole.
    sources: Vec<Mapping>,
    is_locked: bool,
    pid: Pid,
    pagemap: File,
}

impl Rewrite {
    /// Any leading part of the `edits` must leave a working program.
    pub(super) fn plan(process: &Process, edits: Vec<Edit>) -> Result<Self> {
        let pages: BTreeSet<u64> = edits.iter().flat_map(Edit::pages).collect();
        let (&first, &last) =
            pages.first().zip(pages.last()).context("there is nothing to change")?;
        let (span, mappings) = (Address(first)..Address(last + page_bytes()), process.mappings()?);
        let overlaps = |it: &&Mapping| it.range.start < span.end && span.start < it.range.end;
        let pieces: Vec<&Mapping> = mappings.iter().filter(overlaps).collect();
        let head = *pieces.first().context("its allocator is no longer mapped")?;
        let is_of_file = |it: &Mapping| (it.inode, &it.path) == (head.inode, &head.path);
        let base = |it: &Mapping| it.range.start.0.wrapping_sub(it.offset.0);
        let length = |it: &&Mapping| it.range.end.min(span.end) - it.range.start.max(span.start);
        ensure!(
            pieces.iter().all(|it| it.is_executable)
                && pieces.iter().map(length).sum::<u64>() == span.end - span.start,
            "its allocator is no longer mapped"
        );
        let is_moved = pieces.iter().all(|it| it.inode == 0);
        // A copy of a file's page would take along another tool's breakpoints, which are fatal there.
        ensure!(
            is_moved || pieces.iter().all(|it| is_of_file(it) && base(it) == base(head)),
            "it has moved only a part of its allocator's code"
        );
        ensure!(
            !is_moved || pieces.iter().all(|it| !it.is_writable),
            "it has moved its allocator's code to writable memory"
        );
        let is_source = |it: &&Mapping| {
            !is_moved
                && is_of_file(it)
                && it.is_accessible
                && it.offset <= head.offset
                && it.range.start <= span.start
        };
        Ok(Self {
            sources: mappings.iter().rev().filter(is_source).cloned().collect(),
            is_locked: is_locked(process, span.start)?,
            pid: process.pid(),
            pagemap: File::open(process.path("pagemap")).context("cannot read its page map")?,
            edits,
            span,
        })
    }

    /// The address space that the second mapping takes for a moment, if it starts near the span.
    pub(super) fn bytes(&self) -> u64 {
        self.span.end - self.span.start
    }

    /// The calls that a swap makes, with made-up addresses. A process with one thread needs none.
    pub(super) fn calls(&self) -> Vec<SystemCall> {
        let (at, length) = (self.span.start, self.bytes());
        let mut all = match self.sources[..] {
            [] => vec![calls::map_blank_code(length)],
            _ => vec![
                calls::duplicate(at, page_bytes()),
                calls::grow(at, page_bytes(), length),
                calls::set_apart(at, length),
            ],
        };
        all.extend([calls::replace(at, length, at), calls::unmap(at, length)]);
        all.extend(
            self.is_locked
                .then(|| [calls::lock(at, length), calls::unlock(at, length)])
                .into_iter()
                .flatten(),
        );
        if self.has_one_thread() { Vec::new() } else { all }
    }

    fn has_one_thread(&self) -> bool {
        fs::read_dir(format!("/proc/{}/task", self.pid)).is_ok_and(|threads| threads.count() == 1)
    }

    /// Writes the edits where they are to stand. No thread may be running that code.
    pub(super) fn write_in_place(&self, memory: &File) -> Result<()> {
        Ok(self
            .edits
            .iter()
            .try_for_each(|edit| memory.write_all_at(&edit.bytes, edit.address.0))?)
    }

    /// Makes the edits, with the help of a stopped thread and some `unused` executable memory.
    pub(super) fn apply(
        &self,
        thread: Pid,
        memory: &File,
        unused: &[Range<Address>],
    ) -> Result<()> {
        if self.has_one_thread() {
            return self.write_in_place(memory);
        }
        Detour::take(thread, memory, unused, b"", |detour| {
            detour.check(&self.calls())?;
            let (copy, lead) = self.map_again(detour)?;
            let swapped = self.swap(detour, memory, copy + lead);
            // Another thread may already have mapped something where the swapped pages were.
            let left = if swapped.is_ok() { lead } else { lead + self.bytes() };
            if left > 0 {
                // What cannot be unmapped is a few pages that never run.
                let _ = detour.call(calls::unmap(copy, left));
            }
            swapped
        })
    }

    /// Maps the span's part of the file again. Returns where, and how many bytes lead up to the span.
    ///
    /// The process may have no way to open the file. But `MREMAP_DONTUNMAP` duplicates a mapping, and
    /// that can then grow. It takes the original's private pages with it, so it is given one page that
    /// has no breakpoint or patch to lose.
    fn map_again(&self, detour: &Detour) -> Result<(Address, u64)> {
        if self.sources.is_empty() {
            return Ok((Address(detour.call(calls::map_blank_code(self.bytes()))?), 0));
        }
        let page = page_bytes();
        let offset_of =
            |mapping: &Mapping, at: Address| mapping.offset.0 + (at - mapping.range.start);
        let mut pages = self.sources.iter().flat_map(|mapping| {
            let count =
                (mapping.range.end.min(self.span.start + page) - mapping.range.start) / page;
            (0..count).rev().map(move |index| (mapping, mapping.range.start + index * page))
        });
        let (source, seed) = pages
            .find(|&(_, at)| self.is_private(at).is_ok_and(|is_private| !is_private))
            .context("every page of its allocator's file has been changed")?;
        let lead =
            offset_of(&self.sources[0], self.span.start).checked_sub(offset_of(source, seed));
        let lead = lead.context("its allocator's file is mapped out of order")?;
        // `move_vma` would unlock the whole mapping that it duplicates a page of.
        if self.is_locked {
            detour.call(calls::unlock(seed, page))?;
        }
        let copy = detour.call(calls::duplicate(seed, page)).map(Address);
        let relocked = if self.is_locked { detour.call(calls::lock(seed, page)) } else { Ok(0) };
        let copy = copy?;
        let grow = || {
            relocked?;
            if !source.is_executable {
                detour.call(calls::make_executable(copy, page))?;
            }
            // Were the copy joined to its neighbours in the end, `uprobe_mmap` would put back the
            // breakpoints of any direct probes. Before commit 2b12d06c37fd it would leak a page too.
            detour.call(calls::set_apart(copy, page))?;
            detour.call(calls::grow(copy, page, lead + self.bytes()))
        };
        let grown = grow().inspect_err(|_| _ = detour.call(calls::unmap(copy, page)))?;
        Ok((Address(grown), lead))
    }

    fn swap(&self, detour: &Detour, memory: &File, copy: Address) -> Result<()> {
        let edited: BTreeSet<u64> = self.edits.iter().flat_map(Edit::pages).collect();
        let mut page = vec![0; page_bytes() as usize];
        for start in (self.span.start.0..self.span.end.0).step_by(page.len()).map(Address) {
            // Whatever others have changed on these pages must survive.
            if self.sources.is_empty() || edited.contains(&start.0) || self.is_private(start)? {
                memory.read_exact_at(&mut page, start.0)?;
                self.edits.iter().for_each(|edit| edit.apply(&mut page, start));
                memory.write_all_at(&page, (copy + (start - self.span.start)).0)?;
            }
        }
        if self.is_locked {
            detour.call(calls::lock(copy, self.bytes()))?;
        }
        match detour.call(calls::replace(copy, self.bytes(), self.span.start)) {
            Err(error) if !error.is::<Stalled>() => Err(error),
            // A thread that has stalled makes the call as soon as it runs again.
            Ok(_) | Err(_) => Ok(()),
        }
    }

    /// Whether the process has its own copy of a page, which may differ from the file.
    fn is_private(&self, Address(page): Address) -> Result<bool> {
        let mut entry = [0; 8];
        self.pagemap.read_exact_at(&mut entry, page / page_bytes() * 8)?;
        Ok(match PageInfo::parse_info(u64::from_ne_bytes(entry)) {
            PageInfo::MemoryPage(flags) => {
                flags.contains(MemoryPageFlags::PRESENT) && !flags.contains(MemoryPageFlags::FILE)
            }
            PageInfo::SwapPage(_) => true,
        })
    }
}

fn is_locked(process: &Process, Address(address): Address) -> Result<bool> {
    // Reading `smaps` walks all of the page tables, which few processes give any reason for.
    if process.status()?.bytes("VmLck") == Some(0) {
        return Ok(false);
    }
    let mut mappings = MemoryMaps::from_file(process.path("smaps"))?.into_iter();
    let mapping =
        mappings.find(|mapping| (mapping.address.0..mapping.address.1).contains(&address));
    Ok(mapping.is_some_and(|mapping| mapping.extension.vm_flags.contains(VmFlags::LO)))
}
