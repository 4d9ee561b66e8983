//! Puts a sampling gate into a process, steers it, and takes its patches out again.
//!
//! A gate's memory is never unmapped, since a thread or a signal frame may point into it for ever.
//! It describes itself, and is used again by whoever comes next.

mod inject;
mod install;
mod seccomp;
mod stop;

use std::collections::HashSet;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};

use anyhow::{Context, Result, bail};
use memtrace_common::probe::{Argument, Flags, Probe, Role};
use memtrace_gate::layout::{self, Settings};
use memtrace_gate::{Patch, patches_in};
use nix::fcntl::{FcntlArg, fcntl};

pub(crate) use self::install::install;
use self::stop::Threads;
pub(crate) use self::stop::{Job, SYSCALL_STOP, Stopper, resume};
use crate::kernel::Site;
use crate::process::{Mapping, Pid, Process, family_tree, open_regular, path_of};

pub(crate) struct Gate {
    address: u64,
    pub(crate) file: File,
    contents: Vec<u8>,
    /// The target's. It stays bound to the image that it was opened on.
    memory: File,
}

pub(crate) fn is_gate(mapping: &Mapping) -> bool {
    let name = mapping.path.file_name().unwrap_or_default().as_encoded_bytes();
    mapping.is_executable && name.strip_prefix(b"memfd:") == Some(layout::NAME.to_bytes())
}

fn open_memory(process: &Process) -> Result<File> {
    File::options()
        .read(true)
        .write(true)
        .open(process.path("mem"))
        .context("cannot open its memory")
}

impl Gate {
    /// Every gate in a process, in use or not.
    fn all_in(process: &Process) -> Result<Vec<Self>> {
        let mappings = process.mappings()?;
        // One whose data could not be mapped is still all file.
        let gates = mappings.iter().filter(|mapping| {
            is_gate(mapping) && mapping.range.end - mapping.range.start == layout::FILE_BYTES
        });
        gates.map(|mapping| Self::open(process, &mapping.range)).collect()
    }

    fn open(process: &Process, range: &Range<u64>) -> Result<Self> {
        let readable =
            open_regular(&process.path(&format!("map_files/{:x}-{:x}", range.start, range.end)))
                .context("cannot open its gate, which takes CAP_CHECKPOINT_RESTORE")?;
        // Only a memory file has seals. Under that name, anything else is not ours to write to.
        fcntl(&readable, FcntlArg::F_GET_SEALS).context("its gate is no memory file")?;
        let mut contents = Vec::new();
        (&readable).take(layout::FILE_BYTES).read_to_end(&mut contents)?;
        let file = File::options().read(true).write(true).open(path_of(&readable))?;
        Ok(Self { address: range.start, file, contents, memory: open_memory(process)? })
    }

    /// Claims the gate for as long as this is held. Forked processes share its file, so each has a
    /// byte of that to lock, by a number that is the same from every PID namespace.
    fn claim(&self, process: &Process) -> Result<()> {
        let innermost = process.thread.status()?.innermost_pid().unwrap_or(process.pid().0);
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
    fn applied(&self) -> Vec<Patch> {
        let mut patches = patches_in(&self.contents);
        patches.retain(|patch| holds(&self.memory, patch.address, patch.jump()));
        patches
    }

    pub(crate) fn is_applied(&self) -> bool {
        !self.applied().is_empty()
    }

    /// Restores the original bytes. Returns whether there were any to restore.
    fn remove(&self, process: &Process) -> Result<bool> {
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
                .try_for_each(|patch| memory.write_all_at(patch.original(), patch.address))?)
        })?;
        Ok(true)
    }

    pub(crate) fn range(&self) -> Range<u64> {
        self.address..self.address + layout::TOTAL_BYTES
    }

    pub(crate) fn sites() -> [Site; 3] {
        let offsets = memtrace_gate::probes();
        [
            (offsets.free, Role::FREE),
            (offsets.take, Role::GATE_TAKE),
            (offsets.sample, Role::GATE_SAMPLE),
        ]
        .map(|(offset, role)| {
            let mut probe = Probe::new(role, Flags::default());
            probe.pointer = Argument::FIRST;
            Site { offset, probe }
        })
    }

    pub(crate) fn interval(&self) -> io::Result<u64> {
        let mut bytes = [0; size_of::<Settings>()];
        self.memory.read_exact_at(&mut bytes, self.address + layout::SETTINGS)?;
        Ok(bytemuck::cast::<_, Settings>(bytes).interval)
    }

    pub(crate) fn steer(&self, interval: u64, credit: u64, refill: u64) -> io::Result<()> {
        let settings =
            Settings { interval, credit, refill, random_state: RandomState::new().hash_one(0) };
        self.memory.write_all_at(bytemuck::bytes_of(&settings), self.address + layout::SETTINGS)?;
        // A countdown wound at a much larger interval would keep a thread unseen for long. A busy
        // thread may write over the reset, and is then caught next time by the countdown's size.
        let mut countdowns =
            vec![[0_u64; 8]; (layout::COUNTDOWNS.end - layout::COUNTDOWNS.start) as usize / 64];
        let start = self.address + layout::COUNTDOWNS.start;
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

    /// Zeroes the pages that are not zero, so that untouched pages stay so.
    fn clear(&self, part: Range<u64>) -> io::Result<()> {
        let mut page = [0; 4096];
        for address in (self.address + part.start..self.address + part.end).step_by(page.len()) {
            self.memory.read_exact_at(&mut page, address)?;
            if page.iter().any(|&byte| byte != 0) {
                self.memory.write_all_at(&[0; 4096], address)?;
            }
        }
        Ok(())
    }
}

fn holds(memory: &File, address: u64, expected: &[u8]) -> bool {
    let mut found = vec![0; expected.len()];
    memory.read_exact_at(&mut found, address).is_ok() && found == expected
}

/// Removes the patches that lie in `code` and that nobody attends. Returns whether there were any.
pub(crate) fn remove_abandoned(process: &Process, code: &Range<u64>) -> Result<bool> {
    let mut any = false;
    for gate in Gate::all_in(process)? {
        if gate.applied().iter().any(|patch| code.contains(&patch.address)) {
            gate.claim(process)?;
            any |= gate.remove(process)?;
        }
    }
    Ok(any)
}

/// Removes what a memtrace that was killed left in these processes and their descendants. Returns what came
/// of it in each one where there was anything.
pub fn detach(mut pending: Vec<Process>) -> Vec<(Pid, Result<()>)> {
    let (mut outcomes, mut seen) = (Vec::new(), HashSet::from([Pid::own()]));
    while !pending.is_empty() {
        seen.extend(pending.iter().map(Process::pid));
        for process in &pending {
            match remove_abandoned(process, &(0..u64::MAX)) {
                Ok(false) => {}
                Err(_) if Process::open(process.pid()).is_err() => {}
                outcome => outcomes.push((process.pid(), outcome.map(drop))),
            }
        }
        // Only now, since until its parent is clean any new child inherits the patches.
        let tree = family_tree().unwrap_or_default();
        let children = pending.iter().filter_map(|parent| tree.get(&parent.pid())).flatten();
        pending = children
            .filter(|child| !seen.contains(child))
            .filter_map(|&child| Process::open(child).ok())
            .collect();
    }
    outcomes
}

#[cfg(feature = "fuzz")]
pub(crate) fn fuzz(bytes: &[u8]) {
    let manifest = [&[0; layout::STUBS.end as usize][..], bytes].concat();
    patches_in(&manifest)
        .iter()
        .for_each(|patch| assert_eq!(patch.original().len(), patch.jump().len()));
    let steps = bytes.as_chunks().0.iter().map(|&[a, b, jt, jf, k @ ..]: &[u8; 8]| {
        libc::sock_filter { code: u16::from_le_bytes([a, b]), jt, jf, k: u32::from_le_bytes(k) }
    });
    seccomp::evaluate(
        &steps.collect::<Vec<_>>(),
        &seccomp::Call { name: "", number: 9, arguments: [Some(1); 6] },
    );
}
