//! Holds a command and its descendants by ptrace at each fork, exec and library load, until the probes
//! are in place. If we die, the kernel lets them all go on.

use std::collections::HashSet;
use std::os::unix::process::ExitStatusExt;
use std::os::unix::thread::JoinHandleExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result};
use memtrace_common::event::HOLD_SIGNAL;
use nix::errno::Errno;
use nix::sys::ptrace::{self, Options};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

use super::command::Launched;
use crate::model::Pid;
use crate::target::hold::{Hold, HoldCause};
use crate::target::ptrace::{SYSCALL_STOP, resume};
use crate::target::status::Status;

/// Gets the supervising thread out of `waitpid`.
const WAKE: Signal = Signal::SIGUSR2;

/// Is told how the command ended, and whether descendants of it are still being traced.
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

impl Supervisor {
    /// Runs the command. `on_hold` is given each hold, and `on_end` is called once the command and
    /// all of its descendants have ended.
    pub(crate) fn start(
        command: Launched,
        on_hold: impl Fn(Hold) + Send + 'static,
        on_end: impl FnOnce() + Send + 'static,
        with_children: bool,
        on_exit: OnExit,
    ) -> Result<Self> {
        extern "C" fn ignore(_: i32) {}
        // SAFETY: the handler does nothing.
        unsafe {
            sigaction(
                WAKE,
                &SigAction::new(SigHandler::Handler(ignore), SaFlags::empty(), SigSet::empty()),
            )?
        };
        let is_released = Arc::new(AtomicBool::new(false));
        let (running, flag) = (Running { command, on_exit }, Arc::clone(&is_released));
        let thread = thread::Builder::new().name("supervisor".into()).spawn(move || {
            let running = running.supervise(&on_hold, with_children, &flag);
            on_end();
            running
        })?;
        Ok(Self { thread, is_released })
    }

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
                let status = wait_for_exit(running.command.pid());
                running.finish(status, false);
            });
        }
    }
}

impl Running {
    /// Returns itself if it is released before the command has ended.
    fn supervise(
        mut self,
        tracer: &impl Fn(Hold),
        with_children: bool,
        is_released: &AtomicBool,
    ) -> Option<Self> {
        let mut options = Options::PTRACE_O_TRACEEXEC
            | Options::PTRACE_O_TRACECLONE
            | Options::PTRACE_O_TRACEEXIT
            | Options::PTRACE_O_TRACESYSGOOD;
        options.set(Options::PTRACE_O_TRACEFORK | Options::PTRACE_O_TRACEVFORK, with_children);
        let pid = self.command.pid();
        let started = ptrace::seize(pid.for_nix(), options)
            .context(
                "cannot attach to the command with ptrace. memtrace may be under a debugger, or \
                 under a seccomp filter that denies ptrace. Start the command yourself, and use \
                 --pid",
            )
            .and_then(|()| Ok(self.command.start()?));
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
        let outcome = self.command.check_exec().map(|()| ExitStatus::from_raw(status));
        (self.on_exit)(outcome, has_descendants);
    }
}

/// Calls `waitpid` itself, since nix cannot report real-time signals, which programs do use.
fn wait(pid: i32, flags: i32) -> nix::Result<(Pid, i32)> {
    let mut status = 0;
    // SAFETY: `status` is a valid place for the result.
    let thread = Errno::result(unsafe { libc::waitpid(pid, &mut status, flags) })?;
    Ok((Pid(thread as u32), status))
}

/// Returns the raw status of a child that is not under ptrace.
pub(super) fn wait_for_exit(pid: Pid) -> i32 {
    let mut statuses = std::iter::repeat_with(|| wait(pid.0 as i32, 0));
    let status = statuses.find(|status| status != &Err(Errno::EINTR)).and_then(Result::ok);
    status.map_or(0, |(_, status)| status)
}

fn on_stop(tracer: &impl Fn(Hold), thread: Pid, status: i32, is_new: bool) {
    let signal = libc::WSTOPSIG(status);
    let is_from_kernel =
        || ptrace::getsiginfo(thread.for_nix()).is_ok_and(|info| info.si_code == libc::SI_KERNEL);
    let process = || {
        Status::of(thread).ok().and_then(|status| status.number::<Pid>("Tgid")).unwrap_or(thread)
    };
    let hold = |cause| Hold::offer(process(), thread, cause, tracer);
    let (mut request, mut deliver) = (libc::PTRACE_CONT, 0);
    match status >> 16 {
        libc::PTRACE_EVENT_EXEC => _ = hold(HoldCause::Executed),
        libc::PTRACE_EVENT_EXIT => _ = hold(HoldCause::ThreadExiting(thread)),
        libc::PTRACE_EVENT_STOP => {
            if is_new && process() == thread {
                hold(HoldCause::Forked);
            }
            // Job control has stopped the thread, and it must stay so until it is continued.
            if signal != libc::SIGTRAP {
                request = libc::PTRACE_LISTEN;
            }
        }
        0 if signal == SYSCALL_STOP
            || signal == HOLD_SIGNAL as i32 && is_from_kernel() && hold(HoldCause::MappedCode) => {}
        0 if signal == libc::SIGSTOP && is_from_kernel() && hold(HoldCause::CopiedCode) => {}
        0 => deliver = signal,
        _ => {}
    }
    resume(request, thread, deliver);
}
