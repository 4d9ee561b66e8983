//! Holds a command and its descendants by ptrace at each fork, exec and library load, until the probes
//! are in place. If we die, the kernel lets them all go on.

use std::collections::HashSet;
use std::io::{Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::os::unix::thread::JoinHandleExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use memtrace_common::event::HOLD_SIGNAL;
use nix::errno::Errno;
use nix::sys::ptrace::{self, Options};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

use super::Launched;
use crate::collect::{Hold, Remote};
use crate::gate::{SYSCALL_STOP, resume};
use crate::process::Pid;

/// Gets the supervising thread out of `waitpid`.
const WAKE: Signal = Signal::SIGUSR2;

pub type OnExit = Box<dyn FnOnce(Result<ExitStatus>, bool) + Send>;

/// A command that has not ended yet.
struct Running {
    command: Launched,
    on_exit: OnExit,
}

pub(crate) struct Supervisor {
    thread: JoinHandle<Option<Running>>,
    is_released: Arc<AtomicBool>,
}

impl Launched {
    pub(crate) fn supervise(
        self,
        tracer: Remote,
        with_children: bool,
        on_exit: OnExit,
    ) -> Result<Supervisor> {
        extern "C" fn ignore(_: i32) {}
        // SAFETY: the handler does nothing.
        unsafe {
            sigaction(
                WAKE,
                &SigAction::new(SigHandler::Handler(ignore), SaFlags::empty(), SigSet::empty()),
            )?
        };
        let is_released = Arc::new(AtomicBool::new(false));
        let (running, flag) = (Running { command: self, on_exit }, Arc::clone(&is_released));
        let thread = thread::Builder::new().name("supervisor".into()).spawn(move || {
            let running = running.supervise(&tracer, with_children, &flag);
            tracer.stop();
            running
        })?;
        Ok(Supervisor { thread, is_released })
    }
}

impl Supervisor {
    /// Lets go of every process, as the exit of their tracing thread does.
    pub(crate) fn release(self) {
        self.is_released.store(true, SeqCst);
        while !self.thread.is_finished() {
            // SAFETY: the thread has not been joined, so its ID is valid.
            unsafe { libc::pthread_kill(self.thread.as_pthread_t(), WAKE as i32) };
            thread::sleep(Duration::from_millis(1));
        }
        if let Ok(Some(running)) = self.thread.join() {
            thread::spawn(move || {
                let mut statuses = std::iter::repeat_with(|| wait(running.command.pid.0 as i32, 0));
                let status =
                    statuses.find(|status| status != &Err(Errno::EINTR)).and_then(Result::ok);
                running.finish(status.map_or(0, |(_, status)| status), false);
            });
        }
    }
}

impl Running {
    /// Returns itself if it is released before the command has ended.
    fn supervise(
        mut self,
        tracer: &Remote,
        with_children: bool,
        is_released: &AtomicBool,
    ) -> Option<Self> {
        let mut options = Options::PTRACE_O_TRACEEXEC
            | Options::PTRACE_O_TRACECLONE
            | Options::PTRACE_O_TRACEEXIT
            | Options::PTRACE_O_TRACESYSGOOD;
        options.set(Options::PTRACE_O_TRACEFORK | Options::PTRACE_O_TRACEVFORK, with_children);
        let pid = self.command.pid;
        let started = ptrace::seize(pid.for_nix(), options)
            .context("cannot hold the command with ptrace. Is memtrace itself under a debugger?")
            .and_then(|()| Ok(self.command.start.write_all(&[0])?));
        if let Err(error) = started {
            (self.on_exit)(Err(error), false);
            return None;
        }
        let (mut running, mut threads) = (Some(self), HashSet::from([pid]));
        while !is_released.load(SeqCst) {
            match wait(-1, libc::__WALL | libc::__WNOTHREAD) {
                Ok((thread, status)) if libc::WIFSTOPPED(status) => {
                    on_stop(tracer, thread, status, threads.insert(thread))
                }
                Ok((thread, status)) => {
                    threads.remove(&thread);
                    if let Some(running) = running.take_if(|_| thread == pid) {
                        running.finish(status, !threads.is_empty());
                    }
                }
                Err(Errno::EINTR) => {}
                Err(_) => break,
            }
        }
        running
    }

    fn finish(mut self, status: i32, has_descendants: bool) {
        let mut errno = [0; 4];
        let outcome = match self.command.failure.read_exact(&mut errno) {
            Ok(()) => {
                let cause = Errno::from_raw(i32::from_ne_bytes(errno)).desc();
                Err(anyhow!(
                    "cannot run `{}`: {cause}. Check its path and permissions",
                    self.command.program
                ))
            }
            Err(_) => Ok(ExitStatus::from_raw(status)),
        };
        (self.on_exit)(outcome, has_descendants);
    }
}

/// nix cannot report real-time signals, which programs do use.
fn wait(pid: i32, flags: i32) -> nix::Result<(Pid, i32)> {
    let mut status = 0;
    // SAFETY: `status` is a valid place for the result.
    let thread = Errno::result(unsafe { libc::waitpid(pid, &mut status, flags) })?;
    Ok((Pid(thread as u32), status))
}

fn on_stop(tracer: &Remote, thread: Pid, status: i32, is_new: bool) {
    let signal = libc::WSTOPSIG(status);
    let is_from_kernel =
        || ptrace::getsiginfo(thread.for_nix()).is_ok_and(|info| info.si_code == libc::SI_KERNEL);
    let process =
        || thread.status().ok().and_then(|status| status.number::<Pid>("Tgid")).unwrap_or(thread);
    let hold = |reason| tracer.hold(process(), thread, reason);
    let (mut request, mut deliver) = (libc::PTRACE_CONT, 0);
    match status >> 16 {
        libc::PTRACE_EVENT_EXEC => _ = hold(Hold::Executed),
        libc::PTRACE_EVENT_EXIT => _ = hold(Hold::Exiting(thread)),
        libc::PTRACE_EVENT_STOP => {
            if is_new && process() == thread {
                hold(Hold::Forked);
            }
            // Job control has stopped it, and it must stay so until it is continued.
            if signal != libc::SIGTRAP {
                request = libc::PTRACE_LISTEN;
            }
        }
        0 if signal == SYSCALL_STOP
            || signal == HOLD_SIGNAL as i32 && is_from_kernel() && hold(Hold::MappedCode) => {}
        0 => deliver = signal,
        _ => {}
    }
    resume(request, thread, deliver);
}
