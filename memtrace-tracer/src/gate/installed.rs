//! A gate that lies in a process, whether its patches are in place or not.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::slice;

use anyhow::{Context, Result, ensure};
use memtrace_binary::path_of;
use memtrace_common::address::{Address, FileOffset};
use memtrace_common::probe::{Argument, Flags, Probe, Role, Site};
use memtrace_common::sampling::MAX_INTERVAL;
use memtrace_gate::layout::{self, GateSettings};
use memtrace_gate::runtime::{NOP_AFTER_JUMP, probe_offsets};
use memtrace_gate::{Patch, Redirect, patches_in, redirects_in};
use nix::fcntl::{FcntlArg, fcntl};

use super::rewrite::{Edit, Rewrite};
use super::tables;
use crate::kernel::Peeker;
use crate::model::{Mapping, Pid};
use crate::target::borrow::Lender;
use crate::target::{Process, open_regular, restrictions};

pub(crate) struct Gate {
    address: Address,
    file: File,
    contents: Vec<u8>,
    /// The target's memory. This file stays bound to the program that it was opened on.
    memory: File,
    /// Whether this memtrace sets the gate's sampling. Any other only listens.
    is_attended: bool,
}

pub(crate) fn is_gate(mapping: &Mapping) -> bool {
    let name = mapping.path.file_name().unwrap_or_default().as_encoded_bytes();
    mapping.is_executable && name.strip_prefix(b"memfd:") == Some(layout::NAME.to_bytes())
}

pub(crate) fn open_memory(process: &Process) -> Result<File> {
    open_memory_through(process.thread())
}

/// Under `proc_mem.force_override=ptrace`, as on Debian 13, code can be written only through the entry
/// of a `thread` that the writer has under ptrace.
pub(crate) fn open_memory_through(thread: Pid) -> Result<File> {
    File::options()
        .read(true)
        .write(true)
        .open(format!("/proc/{thread}/mem"))
        .map_err(restrictions::explain_memory_refusal)
        .context("cannot open its memory")
}

fn gate_mappings(process: &Process) -> Result<Vec<Mapping>> {
    let mut mappings = process.mappings()?;
    mappings.retain(|mapping| {
        is_gate(mapping) && mapping.range.end - mapping.range.start == layout::FILE_BYTES
    });
    Ok(mappings)
}

/// Returns a gate's file, open for reading, and its contents.
fn read_file(process: &Process, mapping: &Mapping) -> Result<(File, Vec<u8>)> {
    let readable = open_regular(&process.link_to(mapping))
        .context("cannot open its gate, which takes CAP_CHECKPOINT_RESTORE")?;
    ensure!(is_memory_file(&readable), "its gate is no memory file");
    let mut contents = Vec::new();
    (&readable).take(layout::FILE_BYTES).read_to_end(&mut contents)?;
    Ok((readable, contents))
}

/// An address in the code of the allocator that the gate in `mapping` was made for. CPython's gate has none.
pub(crate) fn allocator_of(process: &Process, mapping: &Mapping) -> Option<Address> {
    Some(patches_in(&read_file(process, mapping).ok()?.1).first()?.address)
}

/// Whether any gate's patches lie in `code`, for a process whose memory may not be opened.
pub(super) fn peek_for_patches(process: &Process, code: &Range<Address>) -> Result<bool> {
    for mapping in gate_mappings(process)? {
        let mut peeker = Peeker::load().context("cannot tell whether its gate is still in use")?;
        for patch in patches_in(&read_file(process, &mapping)?.1) {
            if code.contains(&patch.address)
                && peeker.finds(process.pid(), patch.address, patch.jump())?
            {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

impl Gate {
    /// Every gate in a process, in use or not.
    pub(super) fn all_in(process: &Process) -> Result<Vec<Self>> {
        gate_mappings(process)?.iter().map(|mapping| Self::open(process, mapping)).collect()
    }

    fn open(process: &Process, mapping: &Mapping) -> Result<Self> {
        let (readable, contents) = read_file(process, mapping)?;
        let file = File::options().read(true).write(true).open(path_of(&readable))?;
        let (address, memory) = (mapping.range.start, open_memory(process)?);
        Ok(Self { address, file, contents, memory, is_attended: false })
    }

    /// Becomes the one memtrace that steers the gate, unless another is. Returns whether this one is.
    ///
    /// Forked processes share the gate's file, so each has a byte of that to lock, by a number that is
    /// the same from every PID namespace.
    pub(crate) fn attend(&mut self, process: &Process) -> Result<bool> {
        if self.is_attended {
            return Ok(true);
        }
        let innermost = process.status()?.innermost_pid().unwrap_or(process.pid().0);
        let namespace = std::fs::metadata(process.path("ns/pid"))?.ino() as i64;
        let l_start = namespace << 24 | i64::from(innermost);
        let lock =
            libc::flock { l_type: libc::F_WRLCK as i16, l_whence: 0, l_start, l_len: 1, l_pid: 0 };
        self.is_attended = fcntl(&self.file, FcntlArg::F_OFD_SETLK(&lock)).is_ok();
        Ok(self.is_attended)
    }

    /// The patches that are in place, in the order in which they went in.
    fn applied(&self) -> Vec<Patch> {
        let mut patches = patches_in(&self.contents);
        patches.retain(|patch| holds(&self.memory, patch.address, patch.jump()));
        patches
    }

    /// The pointers that may lead here, in the order in which they are changed.
    pub(super) fn redirects(&self) -> Vec<Redirect> {
        redirects_in(&self.contents)
    }

    /// Those of the redirects whose pointers have the value that `wanted` gives.
    fn pointing(&self, wanted: fn(&Redirect) -> Address) -> Vec<Redirect> {
        let mut redirects = self.redirects();
        redirects.retain(|it| {
            tables::pointer(&self.memory, it).is_some_and(|(_, found)| found == wanted(it))
        });
        redirects
    }

    /// The address of each patch that is in place, and for each pointer that leads here, that of its table.
    pub(super) fn changes(&self) -> Vec<Address> {
        let tables = self.pointing(|it| it.stub).into_iter().map(|it| it.table);
        self.applied().into_iter().map(|patch| patch.address).chain(tables).collect()
    }

    pub(crate) fn is_applied(&self) -> bool {
        !self.changes().is_empty()
    }

    /// Whether a patch has given way to the file's own bytes. To turn on BTI, glibc's loader maps a library's
    /// code a second time, over the first.
    pub(crate) fn is_wiped(&self) -> bool {
        patches_in(&self.contents).iter().any(|it| holds(&self.memory, it.address, it.original()))
    }

    /// Whether any pointer leads straight to its function.
    pub(crate) fn is_bypassed(&self) -> bool {
        !self.pointing(|it| it.original).is_empty()
    }

    /// Has the pointers lead here.
    pub(super) fn redirect(&self) -> Result<()> {
        Ok(self.redirects().iter().try_for_each(|it| tables::point(&self.memory, it, it.stub))?)
    }

    /// Restores the original bytes and pointers. The jumps in padding stay, since a thread may stand on one.
    pub(super) fn remove(&self, process: &Process, lender: Lender<'_>) -> Result<()> {
        // If no thread can be borrowed, the gate stays, and should cost as little as it can.
        self.steer(MAX_INTERVAL, 1, 1)?;
        self.adopt(&[])?;
        for redirect in self.pointing(|it| it.stub).iter().rev() {
            tables::point(&self.memory, redirect, redirect.original)?;
        }
        let patches = self.applied().into_iter().rev();
        let edits: Vec<_> =
            patches.map(|patch| Edit::new(patch.address, patch.original())).collect();
        if edits.is_empty() {
            return Ok(());
        }
        self.rewrite(Rewrite::plan(process, edits)?, process, lender)
    }

    /// Changes the allocator's code. The borrowed thread takes its detour through the gate's own page.
    pub(super) fn rewrite(
        &self,
        rewrite: Rewrite,
        process: &Process,
        lender: Lender<'_>,
    ) -> Result<()> {
        let unused = self.address + layout::UNUSED.start..self.address + layout::UNUSED.end;
        lender.lend(process, move |thread| {
            rewrite.apply(thread, &open_memory_through(thread)?, slice::from_ref(&unused))
        })
    }

    /// The gate's memory file, on which its probes go.
    pub(crate) fn file(&self) -> &File {
        &self.file
    }

    /// The bytes of that file.
    pub(super) fn contents(&self) -> &[u8] {
        &self.contents
    }

    pub(super) fn memory(&self) -> &File {
        &self.memory
    }

    pub(crate) fn range(&self) -> Range<Address> {
        self.address..self.address + layout::TOTAL_BYTES
    }

    /// The places to probe: the gate's `nop` instructions if probes on those `make_calls`, or else its jumps.
    pub(crate) fn sites(&self, make_calls: bool) -> [Site; 4] {
        let mut flags = Flags::empty();
        flags.set(Flags::PYTHON_OBJECTS, !self.redirects().is_empty());
        flags.set(Flags::CALLED, make_calls);
        let skip = if make_calls { NOP_AFTER_JUMP } else { 0 };
        let offsets = probe_offsets();
        [
            (offsets.free, Role::FREE),
            (offsets.take, Role::GATE_TAKE),
            (offsets.sample, Role::GATE_SAMPLE),
            (offsets.heap, Role::GATE_HEAP),
        ]
        .map(|(FileOffset(offset), role)| {
            let mut probe = Probe::new(role, flags);
            probe.pointer = Argument::FIRST;
            Site { offset: FileOffset(offset + skip), probe }
        })
    }

    pub(crate) fn interval(&self) -> io::Result<u64> {
        let mut bytes = [0; size_of::<GateSettings>()];
        self.memory.read_exact_at(&mut bytes, self.address.0 + layout::SETTINGS)?;
        Ok(bytemuck::cast::<_, GateSettings>(bytes).interval)
    }

    /// Sets the sampling, if this memtrace attends the gate.
    pub(crate) fn steer(&self, interval: u64, credit: u64, refill: u64) -> io::Result<()> {
        if !self.is_attended {
            return Ok(());
        }
        let settings =
            GateSettings { interval, credit, refill, random_state: RandomState::new().hash_one(0) };
        self.write(layout::SETTINGS, bytemuck::bytes_of(&settings))?;
        // A countdown wound at a much larger interval would keep a thread unseen for long. A busy
        // thread may write over the reset, and is then caught next time by the countdown's size.
        let mut countdowns =
            vec![[0_u64; 8]; (layout::COUNTDOWNS.end - layout::COUNTDOWNS.start) as usize / 64];
        let start = self.address.0 + layout::COUNTDOWNS.start;
        self.memory.read_exact_at(bytemuck::cast_slice_mut(&mut countdowns), start)?;
        for (&[left, wound_at, ..], address) in countdowns.iter().zip((start..).step_by(64)) {
            if wound_at / 4 > interval || left / 40 > interval {
                self.memory.write_all_at(&[0; 16], address)?;
            }
        }
        Ok(())
    }

    /// Makes the gate ready to have patches lead into it.
    pub(super) fn reset(&self) -> io::Result<()> {
        if !self.is_applied() {
            // The blocks in its set have been freed unseen since it was last used.
            self.clear(layout::SETTINGS..layout::COUNTDOWNS.start)?;
            self.clear(layout::FILTER.start..layout::ADOPTED)?;
        }
        // Until the gate is steered, it starts exact and soon backs off.
        self.steer(0, 128, 128)
    }

    /// Has the gate report every free until [`Self::adopt`]. No patch may lead into the gate yet.
    pub(crate) fn begin_adoption(&self) -> io::Result<()> {
        self.write(layout::IS_ADOPTING, &1_u64.to_le_bytes())?;
        self.write(layout::FILTER.start, &vec![u8::MAX; layout::FILTER.count()])
    }

    /// Has the gate report the frees of these blocks and of its own samples, and no others any more.
    /// This does nothing unless an adoption has begun.
    pub(crate) fn adopt(&self, blocks: &[Address]) -> io::Result<()> {
        if holds(&self.memory, self.address + layout::IS_ADOPTING, &[0; 8]) {
            return Ok(());
        }
        let blocks = &blocks[..blocks.len().min(layout::MAX_ADOPTED as usize)];
        self.write(layout::ADOPTED, bytemuck::cast_slice(blocks))?;
        self.write(layout::ADOPTED_COUNT, &(blocks.len() as u64 + 1).to_le_bytes())
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.memory.write_all_at(bytes, (self.address + offset).0)
    }

    /// Zeroes the pages that are not zero, so that untouched pages stay so.
    fn clear(&self, part: Range<u64>) -> io::Result<()> {
        // Each part is a multiple of the smallest page.
        let mut page = vec![0; 4096];
        for offset in part.step_by(page.len()) {
            self.memory.read_exact_at(&mut page, (self.address + offset).0)?;
            if page.iter().any(|&byte| byte != 0) {
                page.fill(0);
                self.memory.write_all_at(&page, (self.address + offset).0)?;
            }
        }
        Ok(())
    }
}

/// Only a memory file has seals.
pub(super) fn is_memory_file(file: &File) -> bool {
    fcntl(file, FcntlArg::F_GET_SEALS).is_ok()
}

pub(super) fn read(memory: &File, address: Address, length: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; length];
    memory.read_exact_at(&mut bytes, address.0).map(|()| bytes)
}

pub(crate) fn holds(memory: &File, address: Address, expected: &[u8]) -> bool {
    read(memory, address, expected.len()).is_ok_and(|found| found == expected)
}
