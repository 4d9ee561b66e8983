//! Has a borrowed thread make system calls, and puts it back as it was.

use std::cell::Cell;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use memtrace_common::address::Address;
use memtrace_gate::runtime::detour_code;
use nix::errno::Errno;

use super::arch::{self, ThreadState};
use super::calls;
use super::installed::read;
use super::stops::{set_signal_mask, signal_mask, stop_again, transfer, wait};
use crate::model::Pid;
use crate::target::borrow::NotNow;
use crate::target::ptrace::{SYSCALL_STOP, Wait, next_stop, resume};
use crate::target::seccomp::{Filters, SystemCall};

const NAME_BYTES: usize = 16;
/// The libc crate has this number for some processors only.
const PTRACE_GET_RSEQ_CONFIGURATION: libc::c_uint = 0x420f;

/// A stopped thread that has been sent to a piece of our code. That code can lead it home from any
/// point, so memtrace may die at any moment.
pub(crate) struct Detour {
    thread: Pid,
    original: ThreadState,
    filters: Filters,
    code: u64,
    /// The address of a string in the target, for a call that needs one.
    name: u64,
    /// Whether the thread has been left to finish its call, and to go home, by itself.
    is_stalled: Cell<bool>,
}

impl Detour {
    /// Has `work` make calls with a stopped thread. `unused` is executable memory that nothing uses,
    /// and `name` is left where [`Self::name`] says.
    pub(crate) fn take<T>(
        thread: Pid,
        memory: &File,
        unused: &[Range<Address>],
        name: &[u8],
        work: impl FnOnce(&Self) -> Result<T>,
    ) -> Result<T> {
        let filters = Filters::of(thread)?;
        Self::calls_on_the_way_home().iter().try_for_each(|call| filters.check(call))?;
        Self::check_room(memory, unused)?;
        // At an exec, the system call has yet to return. A signal that is due is delivered first, and
        // the thread stops again at the start of its handler.
        stop_again(thread, next_stop(thread, Duration::ZERO).signal())?;
        let original = ThreadState::of(thread, memory)?;
        ensure!(!is_in_restartable_sequence(thread, memory, original.pc()), NotNow::InSequence);
        let mask = signal_mask(thread)?;
        let mut bytes = [detour_code().bytes, &original.way_home(mask), name].concat();
        bytes.resize(bytes.len() - name.len() + NAME_BYTES, 0);
        // A thread that needs more room than the least may need less at another moment.
        let (Address(code), covered) =
            find_room(memory, unused, bytes.len()).ok_or(NotNow::TooManyRegisters)?;
        memory.write_all_at(&bytes, code).context("its code cannot be written to")?;

        let name = code + (bytes.len() - NAME_BYTES) as u64;
        let detour = Self { thread, original, filters, code, name, is_stalled: Cell::new(false) };
        // From here the thread finds its own way back. So the registers go before the mask.
        detour.aim(detour_code().plain, &calls::close(u64::MAX))?;
        set_signal_mask(thread, u64::MAX)?;
        let outcome = work(&detour);
        // A thread that cannot be put back goes home by itself, and still needs the detour for that.
        if !detour.is_stalled.get() && detour.put_back(mask).is_ok() {
            let _ = memory.write_all_at(&covered, code);
        }
        outcome
    }

    fn put_back(&self, mask: u64) -> Result<()> {
        // Only in the kind of stop that it came from does the thread restart an interrupted call.
        if next_stop(self.thread, Duration::ZERO) == Wait::Stopped(SYSCALL_STOP) {
            stop_again(self.thread, 0)?;
        }
        self.original.put_back(self.thread, mask)
    }

    /// The calls that the thread makes by itself if memtrace dies.
    pub(crate) fn calls_on_the_way_home() -> Vec<SystemCall> {
        [&[calls::close(u64::MAX), calls::set_signal_mask()], arch::MORE_CALLS_HOME].concat()
    }

    /// Fails unless there is room for a detour.
    pub(crate) fn check_room(memory: &File, unused: &[Range<Address>]) -> Result<()> {
        let least = detour_code().bytes.len() + arch::LEAST_WAY_HOME_BYTES + NAME_BYTES;
        let room = find_room(memory, unused, least).map(drop);
        room.context("none of its code has room for the instructions that map a gate")
    }

    /// Fails unless the thread's seccomp filters allow all of these calls.
    pub(crate) fn check(&self, calls: &[SystemCall]) -> Result<()> {
        calls.iter().try_for_each(|call| self.filters.check(call))
    }

    pub(crate) fn name(&self) -> Address {
        Address(self.name)
    }

    pub(crate) fn call(&self, call: SystemCall) -> Result<u64> {
        self.enter(detour_code().plain, &call)
    }

    /// Makes the call `open`, then the `mmap` that `map` gives for the new descriptor, and closes that.
    pub(crate) fn map_new_file(
        &self,
        open: SystemCall,
        map: impl FnOnce(u64) -> Result<SystemCall>,
    ) -> Result<()> {
        let descriptor = self.enter(detour_code().opening, &open)?;
        let mapped = map(descriptor).and_then(|map| self.enter(detour_code().with_file, &map));
        self.call(calls::close(descriptor))?;
        mapped.map(drop)
    }

    fn aim(&self, entry: u64, call: &SystemCall) -> nix::Result<()> {
        self.original.aim(self.thread, self.code + entry, call)
    }

    fn enter(&self, entry: u64, call: &SystemCall) -> Result<u64> {
        ensure!(!self.is_stalled.get(), "its thread has stalled");
        self.filters.check(call)?;
        self.aim(entry, call)?;
        // The thread stops as the call begins and as it ends. Only SIGSTOP can come between.
        let (mut stops, mut signal) = (0, 0);
        while stops < 2 {
            resume(libc::PTRACE_SYSCALL, self.thread, signal);
            let code = wait(self.thread).inspect_err(|_| self.is_stalled.set(true))?;
            stops += u32::from(code == SYSCALL_STOP);
            signal = Wait::Stopped(code).signal();
        }
        match arch::result(self.thread)? as i64 {
            error @ -4095..0 => Err(Errno::from_raw(-error as i32))
                .with_context(|| format!("its {} failed", call.name)),
            result => Ok(result as u64),
        }
    }
}

/// A place for a detour of this `size`, and the bytes that are there now. A killed memtrace may have left
/// a detour that its thread, or a signal frame, still needs.
fn find_room(memory: &File, unused: &[Range<Address>], size: usize) -> Option<(Address, Vec<u8>)> {
    unused.iter().find_map(|range| {
        let start = Address(range.start.0.checked_next_multiple_of(arch::DETOUR_ALIGNMENT)?);
        let bytes = read(memory, start, (range.end - start) as usize).ok()?;
        let mut rest = &bytes[..];
        while let Some(way_home) = rest.strip_prefix(detour_code().bytes) {
            rest = way_home.get(arch::way_home_bytes(way_home)?.checked_add(NAME_BYTES)?..)?;
        }
        Some((start + (bytes.len() - rest.len()) as u64, rest.get(..size)?.to_vec()))
    })
}

/// The kernel aborts a restartable sequence when its thread is interrupted, but would not notice if the
/// thread went elsewhere first and was then put back.
fn is_in_restartable_sequence(thread: Pid, memory: &File, pc: u64) -> bool {
    let word = |address: u64| {
        let mut bytes = [0; 8];
        memory.read_exact_at(&mut bytes, address).ok().map(|()| u64::from_le_bytes(bytes))
    };
    let mut configuration = [0_u64; 3];
    let mut is_inside = || {
        transfer(PTRACE_GET_RSEQ_CONFIGURATION, thread, &mut configuration).ok()?;
        let sequence = word(configuration[0].wrapping_add(8))?;
        Some(pc.wrapping_sub(word(sequence.wrapping_add(8))?) < word(sequence.wrapping_add(16))?)
    };
    is_inside() == Some(true)
}
