//! The registers of a borrowed thread on x86-64.

use std::fs::File;

use anyhow::Result;
use libc::user_regs_struct;
use nix::sys::ptrace;

use crate::gate::stops::set_signal_mask;
use crate::model::Pid;
use crate::target::arch::ERESTARTNOHAND;
use crate::target::seccomp::SystemCall;

/// What follows the detour's code: the signal mask, nine registers, and where to go on.
type WayHome = [u64; 11];

pub(crate) const DETOUR_ALIGNMENT: u64 = 1;
pub(crate) const LEAST_WAY_HOME_BYTES: usize = size_of::<WayHome>();
/// The thread gets home by a jump.
pub(crate) const MORE_CALLS_HOME: &[SystemCall] = &[];

/// The length of the way home with which these bytes begin.
pub(crate) fn way_home_bytes(_: &[u8]) -> Option<usize> {
    Some(size_of::<WayHome>())
}

/// What the system call has returned that the thread has just made.
pub(crate) fn result(thread: Pid) -> nix::Result<u64> {
    Ok(ptrace::getregs(thread.for_nix())?.rax)
}

/// A stopped thread as it was before its detour.
pub(crate) struct ThreadState(user_regs_struct);

impl ThreadState {
    pub(crate) fn of(thread: Pid, _memory: &File) -> Result<Self> {
        Ok(Self(ptrace::getregs(thread.for_nix())?))
    }

    pub(crate) fn pc(&self) -> u64 {
        self.0.rip
    }

    /// The data by which the detour's code leads the thread back to this state, and to this signal mask.
    pub(crate) fn way_home(&self, mask: u64) -> Vec<u8> {
        const ERESTARTSYS: i64 = 512;
        const ERESTART_RESTARTBLOCK: i64 = 516;
        let mut r = self.0;
        // Should it return by itself, an interrupted system call must be made again.
        match (r.orig_rax as i64, (r.rax as i64).wrapping_neg()) {
            (0.., ERESTARTSYS..=ERESTARTNOHAND) => (r.rax, r.rip) = (r.orig_rax, r.rip - 2),
            (0.., ERESTART_RESTARTBLOCK) => {
                (r.rax, r.rip) = (libc::SYS_restart_syscall as u64, r.rip - 2)
            }
            _ => {}
        }
        let words: WayHome =
            [mask, r.rax, r.rcx, r.rdx, r.rdi, r.r8, r.r9, r.r10, r.r11, r.rsi, r.rip];
        bytemuck::bytes_of(&words).to_vec()
    }

    /// Readies the thread to make a call through the instruction at `rip`.
    pub(crate) fn aim(&self, thread: Pid, rip: u64, call: &SystemCall) -> nix::Result<()> {
        let [rdi, rsi, rdx, r10, r8, r9] = call.arguments;
        let (rax, orig_rax) = (call.number as u64, u64::MAX);
        let registers =
            user_regs_struct { rip, rax, orig_rax, rdi, rsi, rdx, r10, r8, r9, ..self.0 };
        ptrace::setregs(thread.for_nix(), registers)
    }

    pub(crate) fn put_back(&self, thread: Pid, mask: u64) -> Result<()> {
        set_signal_mask(thread, mask)?;
        Ok(ptrace::setregs(thread.for_nix(), self.0)?)
    }
}
