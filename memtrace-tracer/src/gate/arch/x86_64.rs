//! Has a borrowed thread make system calls, and puts it back as it was.

use std::cell::Cell;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use libc::user_regs_struct;
use memtrace_common::address::Address;
pub(crate) use memtrace_gate::x86_64::GatePlan;
use memtrace_gate::x86_64::runtime::detour_code;
pub(crate) use memtrace_gate::x86_64::runtime::{NOP_AFTER_JUMP, probe_offsets};
use nix::errno::Errno;
use nix::sys::ptrace;

use crate::model::Pid;
use crate::target::arch::ERESTARTNOHAND;
use crate::target::borrow::{LONG_WAIT, NotNow};
use crate::target::ptrace::{SYSCALL_STOP, Wait, next_stop, resume};
use crate::target::seccomp::{Filters, SystemCall};

/// A jump reaches this far in either direction.
pub(crate) const REACH: u64 = 1 << 31;

/// What follows the detour's code: the signal mask, nine registers, where to go on, and a name.
type Saved = [u64; 13];
const NAME_BYTES: usize = 16;

/// A stopped thread that has been sent to a piece of our code. That code can lead it home from any
/// point, so memtrace may die at any moment.
pub(crate) struct Detour {
    thread: Pid,
    original: user_regs_struct,
    filters: Filters,
    code: u64,
    /// The address of a string in the target, for a call that needs one.
    name: u64,
    /// Whether the thread has been left to finish its call, and to go home, by itself.
    is_stalled: Cell<bool>,
}

/// The thread has been sent to make a call, and will make it once it runs.
#[derive(Debug, thiserror::Error)]
#[error("its thread did not run within {LONG_WAIT:?}: is it frozen?")]
pub(crate) struct Stalled;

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
        let (Address(code), covered) = find_room(memory, unused)?;
        // At an exec, the system call has yet to return. A signal that is due is delivered first, and
        // the thread stops again at the start of its handler.
        stop_again(thread, next_stop(thread, Duration::ZERO).signal())?;
        let original = ptrace::getregs(thread.for_nix())?;
        ensure!(!is_in_restartable_sequence(thread, memory, original.rip), NotNow);
        let mut mask = 0_u64;
        transfer(libc::PTRACE_GETSIGMASK, thread, &mut mask)?;
        let bytes =
            [detour_code().bytes, bytemuck::bytes_of(&saved(mask, original, name))].concat();
        memory.write_all_at(&bytes, code).context("its code cannot be written to")?;

        let name = code + (bytes.len() - NAME_BYTES) as u64;
        let detour = Self { thread, original, filters, code, name, is_stalled: Cell::new(false) };
        // From here the thread finds its own way back. So the registers go before the mask.
        detour.aim(detour_code().plain, &Self::calls_on_the_way_home()[0])?;
        transfer(libc::PTRACE_SETSIGMASK, thread, &mut { u64::MAX })?;
        let outcome = work(&detour);
        // A thread that cannot be put back goes home by itself, and still needs the detour for that.
        if !detour.is_stalled.get() && detour.put_back(mask).is_ok() {
            let _ = memory.write_all_at(&covered, code);
        }
        outcome
    }

    fn put_back(&self, mut mask: u64) -> Result<()> {
        // Only in the kind of stop that it came from does the thread restart an interrupted call.
        if next_stop(self.thread, Duration::ZERO) == Wait::Stopped(SYSCALL_STOP) {
            stop_again(self.thread, 0)?;
        }
        transfer(libc::PTRACE_SETSIGMASK, self.thread, &mut mask)?;
        Ok(ptrace::setregs(self.thread.for_nix(), self.original)?)
    }

    /// The calls that the thread makes by itself if memtrace dies.
    pub(crate) fn calls_on_the_way_home() -> [SystemCall; 2] {
        let set_mask = [libc::SIG_SETMASK as u64, 0, 0, 8, 0, 0];
        [
            SystemCall { name: "close", number: libc::SYS_close, arguments: [u64::MAX; 6] },
            SystemCall {
                name: "rt_sigprocmask",
                number: libc::SYS_rt_sigprocmask,
                arguments: set_mask,
            },
        ]
    }

    /// Fails unless there is room for a detour.
    pub(crate) fn check_room(memory: &File, unused: &[Range<Address>]) -> Result<()> {
        find_room(memory, unused).map(drop)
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
        let [close, _] = Self::calls_on_the_way_home();
        self.call(SystemCall { arguments: [descriptor; 6], ..close })?;
        mapped.map(drop)
    }

    fn aim(&self, entry: u64, call: &SystemCall) -> nix::Result<()> {
        let [rdi, rsi, rdx, r10, r8, r9] = call.arguments;
        let (rip, rax, orig_rax) = (self.code + entry, call.number as u64, u64::MAX);
        let registers =
            user_regs_struct { rip, rax, orig_rax, rdi, rsi, rdx, r10, r8, r9, ..self.original };
        ptrace::setregs(self.thread.for_nix(), registers)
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
        match ptrace::getregs(self.thread.for_nix())?.rax as i64 {
            error @ -4095..0 => Err(Errno::from_raw(-error as i32))
                .with_context(|| format!("its {} failed", call.name)),
            result => Ok(result as u64),
        }
    }
}

/// A place for a detour, and the bytes that are there now. A killed memtrace may have left a detour
/// that its thread, or a signal frame, still needs.
fn find_room(memory: &File, unused: &[Range<Address>]) -> Result<(Address, Vec<u8>)> {
    let (code, size) = (detour_code().bytes, detour_code().bytes.len() + size_of::<Saved>());
    let places = unused
        .iter()
        .flat_map(|range| (range.start.0..=range.end.0.saturating_sub(size as u64)).step_by(size));
    let mut vacant = places.filter_map(|place| {
        let mut bytes = vec![0; size];
        memory.read_exact_at(&mut bytes, place).ok()?;
        (!bytes.starts_with(code)).then_some((Address(place), bytes))
    });
    vacant.next().context("none of its code has room for the instructions that map a gate")
}

fn wait(thread: Pid) -> Result<i32> {
    match next_stop(thread, LONG_WAIT) {
        Wait::Stopped(code) if code >> 8 != libc::PTRACE_EVENT_EXIT => Ok(code),
        Wait::Stopped(_) | Wait::Exited => bail!("it has exited"),
        Wait::TimedOut => bail!(Stalled),
    }
}

/// Lets a thread go as far as the point where it would return to user mode.
fn stop_again(thread: Pid, signal: i32) -> Result<()> {
    ptrace::interrupt(thread.for_nix())?;
    resume(libc::PTRACE_CONT, thread, signal);
    ensure!(wait(thread)? >> 8 == libc::PTRACE_EVENT_STOP, NotNow);
    Ok(())
}

fn saved(mask: u64, mut r: user_regs_struct, name: &[u8]) -> Saved {
    const ERESTARTSYS: i64 = 512;
    const ERESTART_RESTARTBLOCK: i64 = 516;
    // Should it return by itself, an interrupted system call must be made again.
    match (r.orig_rax as i64, (r.rax as i64).wrapping_neg()) {
        (0.., ERESTARTSYS..=ERESTARTNOHAND) => (r.rax, r.rip) = (r.orig_rax, r.rip - 2),
        (0.., ERESTART_RESTARTBLOCK) => {
            (r.rax, r.rip) = (libc::SYS_restart_syscall as u64, r.rip - 2)
        }
        _ => {}
    }
    let mut text = [0_u8; NAME_BYTES];
    text[..name.len()].copy_from_slice(name);
    let [a, b]: [u64; 2] = bytemuck::cast(text);
    [mask, r.rax, r.rcx, r.rdx, r.rdi, r.r8, r.r9, r.r10, r.r11, r.rsi, r.rip, a, b]
}

/// Makes one of the requests that take the size of a buffer and then its address.
fn transfer<T: bytemuck::Pod>(
    request: libc::c_uint,
    thread: Pid,
    buffer: &mut T,
) -> nix::Result<()> {
    // SAFETY: the kernel keeps within the size given, and any bytes are a valid `T`.
    Errno::result(unsafe { libc::ptrace(request, thread.0, size_of::<T>(), &raw mut *buffer) })
        .map(drop)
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
        transfer(libc::PTRACE_GET_RSEQ_CONFIGURATION, thread, &mut configuration).ok()?;
        let sequence = word(configuration[0].wrapping_add(8))?;
        Some(pc.wrapping_sub(word(sequence.wrapping_add(8))?) < word(sequence.wrapping_add(16))?)
    };
    is_inside() == Some(true)
}
