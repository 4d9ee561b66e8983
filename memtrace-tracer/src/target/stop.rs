//! Stops a process's threads with ptrace, briefly, and leaves no mark.
//!
//! Stops are looked at and never collected. So if we die, the kernel lets every thread go on, with
//! any signal that it was about to get.

use std::collections::BTreeSet;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use nix::errno::Errno;
use nix::sys::ptrace::{self, Options};
use nix::sys::wait::{WaitPidFlag, waitpid};

use super::arch::hide_interruption;
use super::hold::Hold;
use super::process::Process;
use super::status::Status;
use crate::model::Pid;

/// A thread that waits in `vfork`, or for a disk, cannot stop, and the others are not kept waiting.
const DEADLINE: Duration = Duration::from_millis(100);
const ATTEMPTS: u32 = 6;

pub(crate) const SYSCALL_STOP: i32 = libc::SIGTRAP | 0x80;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Threads {
    One,
    All,
}

/// How a process can be made to stand still.
#[derive(Clone, Copy)]
pub(crate) enum Stopper<'a> {
    /// Nobody has the process under ptrace.
    Seize,
    /// We launched the process, and hold the thread that has just mapped the code in question. No
    /// other thread can be running that code yet.
    Held(&'a Hold),
}

/// A failure that may pass, so that the stop is worth trying again.
#[derive(Debug, thiserror::Error)]
pub(crate) enum NotNow {
    #[error("ptrace is refused ({0}): is it being debugged?")]
    Refused(Errno),
    #[error("it has no thread left")]
    NoThread,
    #[error("thread {0} did not stop within {DEADLINE:?}")]
    Slow(Pid),
    #[error("its thread is in a restartable sequence")]
    InRestartableSequence,
    #[error("a signal came between")]
    Signalled,
}

impl Stopper<'_> {
    /// Runs `job` with one of the stopped threads. A job that fails with [`NotNow`] is tried again.
    pub(crate) fn run(
        self,
        process: &Process,
        threads: Threads,
        job: impl Fn(Pid) -> Result<()> + Send + Sync + 'static,
    ) -> Result<()> {
        if let Self::Held(hold) = self {
            return hold.run(Box::new(job));
        }
        let mut attempt = 1;
        loop {
            // A thread that has not stopped cannot be detached from, except by its tracer's exit.
            let outcome = thread::scope(|scope| {
                let (done, outcome) = mpsc::channel();
                let job = &job;
                scope.spawn(move || {
                    done.send(
                        Stopped::all(process, threads).and_then(|stopped| job(stopped.any()?)),
                    )
                });
                loop {
                    match outcome.recv_timeout(DEADLINE) {
                        Err(RecvTimeoutError::Timeout) => reap_dead_threads(process),
                        outcome => return outcome,
                    }
                }
            });
            match outcome.map_err(|_| anyhow!("stopping it failed"))? {
                Err(error) if error.is::<NotNow>() && attempt < ATTEMPTS => {
                    thread::sleep(DEADLINE / 4 * attempt)
                }
                result => return result,
            }
            attempt += 1;
        }
    }
}

fn has_memory(thread: Pid) -> bool {
    Status::of(thread).is_ok_and(|status| status.has_memory())
}

/// A thread in exec waits for its dead siblings to be reaped, and holds a lock that seizing needs.
fn reap_dead_threads(process: &Process) {
    let is_dead = |&thread: &Pid| Status::of(thread).is_ok_and(|status| status.is_zombie());
    for thread in process
        .threads()
        .unwrap_or_default()
        .into_iter()
        .filter(|&thread| thread != process.pid())
        .filter(is_dead)
    {
        let _ = waitpid(thread.for_nix(), Some(WaitPidFlag::__WALL | WaitPidFlag::WNOHANG));
    }
}

/// Lets the threads go when dropped.
struct Stopped {
    /// Each thread comes with the code of its stop.
    threads: Vec<(Pid, i32)>,
    since: Instant,
}

impl Stopped {
    fn all(process: &Process, which: Threads) -> Result<Self> {
        let (mut stopped, mut seen) =
            (Self { threads: Vec::new(), since: Instant::now() }, BTreeSet::new());
        // Until all stand still, any of them may start another.
        loop {
            let threads =
                if which == Threads::All { process.threads()? } else { [process.thread()].into() };
            let mut new: Vec<Pid> = Vec::new();
            for thread in threads.into_iter().filter(|&thread| seen.insert(thread)) {
                match ptrace::seize(thread.for_nix(), Options::PTRACE_O_TRACESYSGOOD) {
                    Ok(()) => new.push(thread),
                    Err(_) if !has_memory(thread) => {}
                    Err(error) => bail!(NotNow::Refused(error)),
                }
            }
            if process.has_exited() {
                bail!("it has exited");
            }
            new.iter().for_each(|thread| _ = ptrace::interrupt(thread.for_nix()));
            if new.is_empty() {
                return Ok(stopped);
            }
            // Past the deadline, those that have stopped are still noted, to be let go properly.
            let codes: Vec<_> = new
                .into_iter()
                .map(|thread| (thread, next_stop(thread, stopped.since + DEADLINE)))
                .collect();
            stopped.threads.extend(
                codes.iter().filter_map(|(thread, code)| Some((*thread, (*code.as_ref().ok()?)?))),
            );
            codes.into_iter().try_for_each(|(_, code)| code.map(drop))?;
        }
    }

    fn any(&self) -> Result<Pid> {
        Ok(self.threads.first().ok_or(NotNow::NoThread)?.0)
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        for &(thread, _) in &self.threads {
            hide_interruption(thread);
            let code = next_stop(thread, Instant::now()).ok().flatten().unwrap_or(0);
            resume(libc::PTRACE_DETACH, thread, signal_of(code));
        }
        tracing::debug!(
            "paused {} threads for {:.2} ms",
            self.threads.len(),
            self.since.elapsed().as_secs_f64() * 1e3
        );
    }
}

/// The signal that a thread in this stop is about to get, or 0.
pub(crate) fn signal_of(code: i32) -> i32 {
    if code >> 8 == 0 && code != SYSCALL_STOP { code } else { 0 }
}

/// Lets a stopped thread go on. This calls ptrace itself, since nix cannot pass on a real-time signal.
pub(crate) fn resume(request: libc::c_uint, thread: Pid, signal: i32) {
    // SAFETY: these requests take no addresses. They fail only if the thread has been killed.
    unsafe { libc::ptrace(request, thread.0, 0_usize, signal as usize) };
}

/// Waits for a thread to stop, and returns the code of the stop; `None` if it exits.
pub(crate) fn next_stop(thread: Pid, deadline: Instant) -> Result<Option<i32>> {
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
            Err(Errno::ECHILD) => return Ok(None),
            Ok(_) if pid != 0 => return Ok((code == libc::CLD_TRAPPED).then_some(status)),
            // A first thread that exits is not reported while others live.
            _ if Instant::now() >= deadline && has_memory(thread) => bail!(NotNow::Slow(thread)),
            _ if Instant::now() >= deadline => return Ok(None),
            _ => thread::sleep(Duration::from_micros(30)),
        }
    }
}
