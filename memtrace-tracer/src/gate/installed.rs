//! A gate that lies in a process, whether its patches are in place or not.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};

use anyhow::{Context, Result, bail};
use memtrace_binary::path_of;
use memtrace_common::address::Address;
use memtrace_common::probe::{Argument, Flags, Probe, Role, Site};
use memtrace_gate::layout::{self, GateSettings};
use memtrace_gate::{GateImage, Patch, patches_in};
use nix::fcntl::{FcntlArg, fcntl};

use super::arch::probe_offsets;
use crate::model::Mapping;
use crate::target::stop::{Stopper, Threads};
use crate::target::{Process, open_regular, page_bytes};

pub(crate) struct Gate {
    address: Address,
    file: File,
    contents: Vec<u8>,
    /// The target's memory. This file stays bound to the program that it was opened on.
    memory: File,
}

pub(crate) fn is_gate(mapping: &Mapping) -> bool {
    let name = mapping.path.file_name().unwrap_or_default().as_encoded_bytes();
    mapping.is_executable && name.strip_prefix(b"memfd:") == Some(layout::NAME.to_bytes())
}

pub(super) fn open_memory(process: &Process) -> Result<File> {
    File::options()
        .read(true)
        .write(true)
        .open(process.path("mem"))
        .context("cannot open its memory")
}

impl Gate {
    /// Every gate in a process, in use or not.
    pub(super) fn all_in(process: &Process) -> Result<Vec<Self>> {
        let mappings = process.mappings()?;
        // A gate whose data could not be mapped is still all file.
        let gates = mappings.iter().filter(|mapping| {
            is_gate(mapping) && mapping.range.end - mapping.range.start == layout::FILE_BYTES
        });
        gates.map(|mapping| Self::open(process, mapping)).collect()
    }

    fn open(process: &Process, mapping: &Mapping) -> Result<Self> {
        let readable = open_regular(&process.link_to(mapping))
            .context("cannot open its gate, which takes CAP_CHECKPOINT_RESTORE")?;
        // Only a memory file has seals. Under that name, anything else is not ours to write to.
        fcntl(&readable, FcntlArg::F_GET_SEALS).context("its gate is no memory file")?;
        let mut contents = Vec::new();
        (&readable).take(layout::FILE_BYTES).read_to_end(&mut contents)?;
        let file = File::options().read(true).write(true).open(path_of(&readable))?;
        Ok(Self { address: mapping.range.start, file, contents, memory: open_memory(process)? })
    }

    /// Claims the gate for as long as this is held. Forked processes share its file, so each has a
    /// byte of that to lock, by a number that is the same from every PID namespace.
    pub(super) fn claim(&self, process: &Process) -> Result<()> {
        let innermost = process.status()?.innermost_pid().unwrap_or(process.pid().0);
        let namespace = std::fs::metadata(process.path("ns/pid"))?.ino() as i64;
        let l_start = namespace << 24 | i64::from(innermost);
        let lock =
            libc::flock { l_type: libc::F_WRLCK as i16, l_whence: 0, l_start, l_len: 1, l_pid: 0 };
        if fcntl(&self.file, FcntlArg::F_OFD_SETLK(&lock)).is_err() {
            bail!(
                "another memtrace is tracing it through a gate. Stop that one, or ask it for the report"
            );
        }
        Ok(())
    }

    /// The patches that are in place, in the order in which they went in.
    pub(super) fn applied(&self) -> Vec<Patch> {
        let mut patches = patches_in(&self.contents);
        patches.retain(|patch| holds(&self.memory, patch.address, patch.jump()));
        patches
    }

    pub(crate) fn is_applied(&self) -> bool {
        !self.applied().is_empty()
    }

    /// Restores the original bytes. Returns whether there were any to restore.
    pub(super) fn remove(&self, process: &Process) -> Result<bool> {
        let patches = self.applied();
        if patches.is_empty() {
            return Ok(false);
        }
        // If the stop fails, the gate stays, and should cost as little as it can.
        self.rest()?;
        let memory = self.memory.try_clone()?;
        Stopper::Seize.run(process, Threads::All, move |_| {
            let mut present =
                patches.iter().rev().filter(|patch| holds(&memory, patch.address, patch.jump()));
            Ok(present
                .try_for_each(|patch| memory.write_all_at(patch.original(), patch.address.0))?)
        })?;
        Ok(true)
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

    pub(crate) fn sites() -> [Site; 3] {
        let offsets = probe_offsets();
        [
            (offsets.free, Role::FREE),
            (offsets.take, Role::GATE_TAKE),
            (offsets.sample, Role::GATE_SAMPLE),
        ]
        .map(|(offset, role)| {
            let mut probe = Probe::new(role, Flags::empty());
            probe.pointer = Argument::FIRST;
            Site { offset, probe }
        })
    }

    pub(crate) fn interval(&self) -> io::Result<u64> {
        let mut bytes = [0; size_of::<GateSettings>()];
        self.memory.read_exact_at(&mut bytes, self.address.0 + layout::SETTINGS)?;
        Ok(bytemuck::cast::<_, GateSettings>(bytes).interval)
    }

    pub(crate) fn steer(&self, interval: u64, credit: u64, refill: u64) -> io::Result<()> {
        let settings =
            GateSettings { interval, credit, refill, random_state: RandomState::new().hash_one(0) };
        self.memory
            .write_all_at(bytemuck::bytes_of(&settings), self.address.0 + layout::SETTINGS)?;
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

    fn rest(&self) -> io::Result<()> {
        self.steer(memtrace_common::sampling::MAX_INTERVAL, 1, 1)
    }

    /// Makes the gate ready to have the patches of `image` lead into it.
    pub(super) fn prepare(&mut self, image: &GateImage) -> io::Result<()> {
        if self.contents != image.file {
            self.file.write_all_at(&image.file, 0)?;
            self.contents.clone_from(&image.file);
        } else if !self.is_applied() {
            // The blocks in its set have been freed unseen since it was last used.
            self.clear(layout::FILTER..layout::TOTAL_BYTES)?;
        }
        // Until the gate is steered, it starts exact and soon backs off.
        self.steer(0, 128, 128)
    }

    /// Zeroes the pages that are not zero, so that untouched pages stay so.
    fn clear(&self, part: Range<u64>) -> io::Result<()> {
        let mut page = vec![0; page_bytes() as usize];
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

pub(super) fn holds(memory: &File, address: Address, expected: &[u8]) -> bool {
    let mut found = vec![0; expected.len()];
    memory.read_exact_at(&mut found, address.0).is_ok() && found == expected
}
