//! The registers of a borrowed thread on arm64.
//!
//! The kernel's `do_signal` moves a thread back to its `svc` before a debugger sees it, and keeps to itself
//! how the call was to be restarted. So where that matters, the thread is let into the call once more.

mod vectors;

use std::fs::File;

use anyhow::{Result, bail};
use libc::user_regs_struct;
use memtrace_common::address::Address;
use nix::sys::ptrace;

use self::vectors::Vectors;
use crate::gate::holds;
use crate::gate::stops::{set_signal_mask, stop_again, wait};
use crate::model::Pid;
use crate::target::arch::SVC;
use crate::target::borrow::NotNow;
use crate::target::ptrace::{SYSCALL_STOP, Wait, resume};
use crate::target::seccomp::SystemCall;
use crate::target::status::Status;

/// What follows the detour's code is the kernel's `rt_sigframe`, from 16 bytes before its `uc_stack` on.
/// These are the indices of its words. The records of the vector registers come last.
const LENGTH: usize = 0;
const AFTER_SLEEP: usize = 1;
const STACK_FLAGS: usize = 3;
const MASK: usize = 5;
const REGISTERS: usize = 23;
const RECORDS: usize = 58;

/// These bits of `PSTATE` say that the thread has just taken an indirect branch, and must find a landing pad.
const BTYPE: u64 = 3 << 10;

const TIMED_CALLS: [libc::c_long; 3] =
    [libc::SYS_nanosleep, libc::SYS_clock_nanosleep, libc::SYS_futex];
/// A signal that has no handler leaves the thread where it was, so a flood of them could keep it there.
const MAX_SIGNALS: usize = 8;

/// A signal frame must be aligned so.
pub(crate) const DETOUR_ALIGNMENT: u64 = 16;
pub(crate) const LEAST_WAY_HOME_BYTES: usize = 8 * RECORDS + Vectors::LEAST_RECORD_BYTES;
pub(crate) const MORE_CALLS_HOME: &[SystemCall] =
    &[SystemCall { name: "rt_sigreturn", number: libc::SYS_rt_sigreturn, arguments: [0; 6] }];

/// The length of the way home with which these bytes begin.
pub(crate) fn way_home_bytes(bytes: &[u8]) -> Option<usize> {
    Some(usize::from_le_bytes(*bytes.first_chunk()?)).filter(|it| it.is_multiple_of(16))
}

/// What the system call has returned that the thread has just made.
pub(crate) fn result(thread: Pid) -> nix::Result<u64> {
    Ok(ptrace::getregs(thread.for_nix())?.regs[0])
}

/// A stopped thread as it was before its detour.
pub(crate) struct ThreadState {
    general: user_regs_struct,
    vectors: Vectors,
    /// The number of the system call that the thread's next instruction makes, if it makes one.
    next_call: Option<libc::c_long>,
}

impl ThreadState {
    /// The kernel resumes a call that has a timeout through `restart_syscall`, and puts that number in `x8`
    /// only as the thread goes on. Without it, the whole timeout would begin again.
    pub(crate) fn of(thread: Pid, memory: &File) -> Result<Self> {
        for _ in 0..MAX_SIGNALS {
            let state = Self::read(thread, memory)?;
            if !state.next_call.is_some_and(|call| TIMED_CALLS.contains(&call)) {
                return Ok(state);
            }
            resume(libc::PTRACE_SYSCALL, thread, 0);
            // A signal that is due comes before the call. The thread then stops at the start of its handler.
            let stop = wait(thread)?;
            stop_again(thread, Wait::Stopped(stop).signal())?;
            if stop == SYSCALL_STOP {
                return Self::read(thread, memory);
            }
        }
        bail!(NotNow::Signalled)
    }

    fn read(thread: Pid, memory: &File) -> Result<Self> {
        let general = ptrace::getregs(thread.for_nix())?;
        let next_call = holds(memory, Address(general.pc), &SVC).then_some(general.regs[8] as _);
        Ok(Self { general, vectors: Vectors::of(thread)?, next_call })
    }

    pub(crate) fn pc(&self) -> u64 {
        self.general.pc
    }

    /// The data by which the detour's code leads the thread back to this state, and to this signal mask.
    pub(crate) fn way_home(&self, mask: u64) -> Vec<u8> {
        let user_regs_struct { regs, sp, pc, pstate } = self.general;
        let (mut words, records) = ([0; RECORDS], self.vectors.records());
        words[LENGTH] = (size_of_val(&words) + records.len()) as u64;
        words[AFTER_SLEEP] =
            if self.next_call == Some(libc::SYS_restart_syscall) { pc + 4 } else { 0 };
        // These flags are invalid, so `restore_altstack` leaves the signal stack as it is, and says nothing.
        words[STACK_FLAGS] = (libc::SS_ONSTACK | libc::SS_DISABLE) as u64;
        words[MASK] = mask;
        words[REGISTERS..][..34].copy_from_slice(&[&regs[..], &[sp, pc, pstate]].concat());
        [bytemuck::bytes_of(&words), &records].concat()
    }

    /// Readies the thread to make a call through the instruction at `pc`.
    pub(crate) fn aim(&self, thread: Pid, pc: u64, call: &SystemCall) -> nix::Result<()> {
        let mut registers =
            user_regs_struct { pc, pstate: self.general.pstate & !BTYPE, ..self.general };
        registers.regs[..6].copy_from_slice(&call.arguments);
        registers.regs[8] = call.number as u64;
        ptrace::setregs(thread.for_nix(), registers)
    }

    pub(crate) fn put_back(&self, thread: Pid, mask: u64) -> Result<()> {
        self.vectors.put_back(thread)?;
        // A signal that has come during the detour must interrupt the thread's call, as it would have. Handled
        // before the call, it would leave a `pause` waiting for ever. So the thread enters the call first. That
        // is done only then, since being let go of inside a call interrupts it too.
        if self.next_call.is_some() && has_signal_to_handle(thread, mask)? {
            ptrace::setregs(thread.for_nix(), self.general)?;
            resume(libc::PTRACE_SYSCALL, thread, 0);
            let entered = wait(thread);
            set_signal_mask(thread, mask)?;
            return entered.map(drop);
        }
        set_signal_mask(thread, mask)?;
        Ok(ptrace::setregs(thread.for_nix(), self.general)?)
    }
}

/// Whether a signal is pending that has a handler, and that this `mask` lets through.
fn has_signal_to_handle(thread: Pid, mask: u64) -> Result<bool> {
    let status = Status::of(thread)?;
    let signals = |field: &str| status.signals(field).unwrap_or(0);
    Ok((signals("SigPnd") | signals("ShdPnd")) & signals("SigCgt") & !mask != 0)
}
