//! Waits for the stops of a thread under ptrace, and lets it go on.
//!
//! Stops are looked at and never collected. So if we die, the kernel lets the thread go on, with any
//! signal that it was about to get.

use std::thread;
use std::time::{Duration, Instant};

use nix::errno::Errno;

use crate::model::Pid;

pub(crate) const SYSCALL_STOP: i32 = libc::SIGTRAP | 0x80;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wait {
    /// The thread has stopped, with this code.
    Stopped(i32),
    Exited,
    TimedOut,
}

impl Wait {
    /// The signal that the thread is about to get, or 0.
    pub(crate) fn signal(self) -> i32 {
        match self {
            Self::Stopped(code) if code >> 8 == 0 && code != SYSCALL_STOP => code,
            Self::Stopped(_) | Self::Exited | Self::TimedOut => 0,
        }
    }
}

/// Lets a stopped thread go on. This calls ptrace itself, since nix cannot pass on a real-time signal.
pub(crate) fn resume(request: libc::c_uint, thread: Pid, signal: i32) {
    // SAFETY: these requests take no addresses. They fail only if the thread has been killed.
    unsafe { libc::ptrace(request, thread.0, 0_usize, signal as usize) };
}

/// Waits until a thread stops. With no `patience`, this tells the stop that the thread is in.
pub(crate) fn next_stop(thread: Pid, patience: Duration) -> Wait {
    let begun = Instant::now();
    loop {
        let flags = libc::WSTOPPED | libc::WEXITED | libc::WNOHANG | libc::WNOWAIT | libc::__WALL;
        // SAFETY: all zeros is a valid `siginfo_t`, which `waitid` fills in as for SIGCHLD.
        let (result, pid, code, status) = unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            (
                libc::waitid(libc::P_PID, thread.0, &mut info, flags),
                info.si_pid(),
                info.si_code,
                info.si_status(),
            )
        };
        match Errno::result(result) {
            Ok(_) if pid != 0 && code == libc::CLD_TRAPPED => return Wait::Stopped(status),
            Ok(_) if pid != 0 => return Wait::Exited,
            Err(Errno::ECHILD) => return Wait::Exited,
            _ if begun.elapsed() >= patience => return Wait::TimedOut,
            // Most stops come within microseconds, and a long wait should cost little.
            _ => thread::sleep((begun.elapsed() / 4).min(Duration::from_micros(500))),
        }
    }
}
