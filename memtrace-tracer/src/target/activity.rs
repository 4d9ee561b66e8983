//! What a thread is doing, and so whether it can be stopped without its noticing.

use std::fs::{self, File};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};

use nix::sys::termios::{LocalFlags, tcgetattr};

use super::arch::{OLD_RESUMABLE_CALLS, SYS_EPOLL_WAIT};
use super::status::Status;
use crate::model::Pid;

/// These signals do nothing unless they are caught, so one that outlives memtrace does no harm.
const HARMLESS_SIGNALS: [i32; 2] = [libc::SIGURG, libc::SIGWINCH];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Running,
    /// The thread is stopped already, or waits in a call that the kernel resumes where it left off.
    Resumable,
    /// The thread waits in `epoll_wait` with no timeout. A stop fails that call with `EINTR`, but
    /// making it again is the same as never having left it.
    Repeatable,
    /// A stop would make the thread's call fail, return short, or wait longer than it was told.
    Blocked,
}

/// One look at a thread. Two that are equal show that it has slept in the same call in between.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Activity {
    /// The text of `/proc/TID/syscall`.
    call: String,
    sleeps: u64,
    is_stopped: bool,
    /// A signal that the thread neither blocks nor catches.
    harmless_signal: Option<i32>,
}

impl Activity {
    /// The number and the arguments of the system call that the thread was in.
    pub(super) fn call(&self) -> Option<(libc::c_long, [u64; 6])> {
        parse(&self.call)
    }

    /// `None` if the thread has exited.
    pub(super) fn of(thread: Pid) -> Option<Self> {
        let status = Status::of(thread).ok().filter(Status::has_memory)?;
        let mask = |field: &str| status.signals(field);
        let call = call_of(thread)?;
        let taken = if hides_mask(&call) { u64::MAX } else { mask("SigBlk")? | mask("SigCgt")? };
        Some(Self {
            sleeps: status.number("voluntary_ctxt_switches")?,
            is_stopped: status.text("State")?.starts_with('T'),
            harmless_signal: HARMLESS_SIGNALS.into_iter().find(|n| taken >> (n - 1) & 1 == 0),
            call,
        })
    }

    /// Both looks must agree, since a thread that seems to run may be just inside a call that hides its mask.
    pub(super) fn harmless_signal(&self, earlier: &Self) -> Option<i32> {
        self.harmless_signal.filter(|_| self.harmless_signal == earlier.harmless_signal)
    }

    /// Whether the thread is in the same call at this very moment.
    pub(super) fn is_in_same_call(&self, thread: Pid) -> bool {
        self.is_stopped || call_of(thread).is_some_and(|call| call == self.call)
    }

    pub(super) fn state(&self, thread: Pid) -> State {
        match self.is_stopped {
            true => State::Resumable,
            false => state_in(&self.call, |descriptor| reads_all_or_nothing(thread, descriptor)),
        }
    }
}

fn call_of(thread: Pid) -> Option<String> {
    fs::read_to_string(format!("/proc/{thread}/syscall")).ok()
}

/// The number and the arguments of the call. `None` for a thread that is running.
fn parse(call: &str) -> Option<(libc::c_long, [u64; 6])> {
    let mut words = call.split_whitespace();
    let number = words.next()?.parse().ok()?;
    let mut argument = || u64::from_str_radix(words.next()?.get(2..)?, 16).ok();
    Some((number, [(); 6].map(|()| argument().unwrap_or(0))))
}

/// Whether the thread blocks other signals during the call than it does outside it.
#[expect(non_upper_case_globals, reason = "libc names the system calls so")]
fn hides_mask(call: &str) -> bool {
    use libc::*;
    parse(call).is_some_and(|(number, [_, _, _, fourth, fifth, sixth])| match number {
        SYS_rt_sigtimedwait | SYS_rt_sigsuspend => true,
        SYS_ppoll => fourth != 0,
        SYS_epoll_pwait | SYS_epoll_pwait2 | SYS_io_uring_enter => fifth != 0,
        SYS_pselect6 => sixth != 0,
        _ => false,
    })
}

fn state_in(call: &str, reads_all_or_nothing: impl Fn(u64) -> bool) -> State {
    use libc::*;
    let Some((number, [first, second, _, fourth, fifth, _])) = parse(call) else {
        return State::Running;
    };
    let is_plain_wait = matches!(second as c_int & FUTEX_CMD_MASK, FUTEX_WAIT | FUTEX_WAIT_BITSET);
    let is_untimed = (fourth as c_int) < 0;
    #[expect(non_upper_case_globals, reason = "libc names the system calls so")]
    match number {
        SYS_futex if is_plain_wait => State::Resumable,
        SYS_read if reads_all_or_nothing(first) => State::Resumable,
        SYS_nanosleep | SYS_clock_nanosleep | SYS_rt_sigsuspend | SYS_ppoll | SYS_pselect6
        | SYS_wait4 | SYS_waitid | SYS_restart_syscall => State::Resumable,
        _ if OLD_RESUMABLE_CALLS.contains(&number) => State::Resumable,
        SYS_epoll_pwait if fifth != 0 => State::Blocked,
        _ if is_untimed && [SYS_EPOLL_WAIT, SYS_epoll_pwait].contains(&number) => State::Repeatable,
        _ => State::Blocked,
    }
}

/// Whether a `read` that waits on this descriptor has taken nothing yet. One on a socket may have, or
/// may have a timeout.
fn reads_all_or_nothing(thread: Pid, descriptor: u64) -> bool {
    const EVENT_FILES: [&str; 4] = ["[eventfd]", "[timerfd]", "[signalfd]", "inotify"];
    let link = format!("/proc/{thread}/fd/{descriptor}");
    let target = fs::read_link(&link).unwrap_or_default().to_string_lossy().into_owned();
    let reads_lines = || {
        let flags = libc::O_NOCTTY | libc::O_NONBLOCK;
        let terminal = File::options().read(true).custom_flags(flags).open(&link).ok()?;
        Some(tcgetattr(terminal).ok()?.local_flags.contains(LocalFlags::ICANON))
    };
    match target.strip_prefix("anon_inode:") {
        Some(kind) => EVENT_FILES.contains(&kind),
        None => fs::metadata(&link).is_ok_and(|file| {
            file.file_type().is_fifo() || is_pseudoterminal(&file) && reads_lines() == Some(true)
        }),
    }
}

/// The device's number decides, since opening any other device could have an effect.
fn is_pseudoterminal(file: &fs::Metadata) -> bool {
    file.file_type().is_char_device() && (136..=143).contains(&libc::major(file.rdev()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_call_that_the_kernel_resumes_may_be_interrupted() {
        let line = |number: libc::c_long, [a, b, c, d, e]: [u64; 5]| {
            format!("{number} {a:#x} {b:#x} {c:#x} {d:#x} {e:#x} 0x0 0x7ffc0000 0x7f000000\n")
        };
        for (call, state) in [
            ("running\n".to_owned(), State::Running),
            ("-1 0x7ffc0000 0x7f000000\n".to_owned(), State::Blocked),
            (line(libc::SYS_futex, [8, 0x189, 0, 0, 0]), State::Resumable),
            (line(libc::SYS_futex, [8, libc::FUTEX_LOCK_PI as u64, 0, 0, 0]), State::Blocked),
            (line(libc::SYS_read, [0, 8, 1, 0, 0]), State::Resumable),
            (line(libc::SYS_read, [3, 8, 1, 0, 0]), State::Blocked),
            (line(SYS_EPOLL_WAIT, [3, 8, 1, 0xffff_ffff, 0]), State::Repeatable),
            (line(SYS_EPOLL_WAIT, [3, 8, 1, 100, 0]), State::Blocked),
            (line(libc::SYS_connect, [3, 8, 16, 0, 0]), State::Blocked),
        ] {
            assert_eq!(state_in(&call, |descriptor| descriptor == 0), state, "{call}");
        }
    }
}
