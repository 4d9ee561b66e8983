//! Asking things of the tracer from other threads.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::gate::{Job, Stopper};
use crate::options::Policy;
use crate::process::{Pid, Process};

/// Why a launched process stands still.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Hold {
    Forked,
    Executed,
    MappedCode,
    Exiting(Pid),
}

pub(super) enum Request {
    Stop,
    /// The sender is dropped once the store is up to date.
    Flush(Sender<()>),
    Hold(Pid, Hold, Sender<Answer>),
    Trace(Process, Policy, Sender<Result<()>>),
    /// With whether to spare a process that was asked for by its ID.
    Release(Pid, bool, Sender<bool>),
}

pub(super) enum Answer {
    /// Only the thread that has a process under ptrace can work on it.
    Run(Job, Sender<Result<()>>),
    GoOn {
        was_ours: bool,
    },
}

/// Has jobs done by whoever is waiting for answers through `reply`.
pub(super) fn stopper(reply: Sender<Answer>) -> Stopper {
    Stopper::Held(Rc::new(move |job| {
        let (done, outcome) = mpsc::channel();
        let _ = reply.send(Answer::Run(job, done));
        outcome.recv().context("it is no longer held")?
    }))
}

/// Once the tracer has stopped, every request returns at once.
#[derive(Clone)]
pub struct Remote {
    requests: Sender<Request>,
    pub(super) bell: Arc<EventFd>,
}

impl Remote {
    pub(super) fn new() -> nix::Result<(Self, Receiver<Request>)> {
        let (requests, receiver) = mpsc::channel();
        let bell = Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?);
        Ok((Self { requests, bell }, receiver))
    }

    /// Detaches from everything, and stores that last moment.
    pub fn stop(&self) {
        self.send(Request::Stop);
    }

    /// Waits until what has been traced so far is in the store, but no longer than `patience`.
    pub fn flush(&self, patience: Duration) {
        let (reply, answer) = mpsc::channel();
        self.send(Request::Flush(reply));
        let _ = answer.recv_timeout(patience);
    }

    /// Returns once the probes are live. For a process that is being traced, it brings the policy up to date.
    pub fn trace(&self, process: Process, policy: Policy) -> Result<()> {
        let (reply, answer) = mpsc::channel();
        self.send(Request::Trace(process, policy, reply));
        answer.recv().context("the tracer is stopping")?
    }

    /// Stops tracing a process: any, or only one that a rule selected. Returns whether it was traced.
    pub fn release(&self, pid: Pid, only_if_selected: bool) -> bool {
        let (reply, answer) = mpsc::channel();
        self.send(Request::Release(pid, only_if_selected, reply));
        answer.recv().unwrap_or(false)
    }

    /// Waits until the process may go on. Returns false if the stop was none of our doing.
    pub(crate) fn hold(&self, pid: Pid, thread: Pid, reason: Hold) -> bool {
        let (reply, answer) = mpsc::channel();
        self.send(Request::Hold(pid, reason, reply));
        for answer in answer {
            match answer {
                Answer::Run(job, done) => _ = done.send(job(thread)),
                Answer::GoOn { was_ours } => return was_ours,
            }
        }
        false
    }

    fn send(&self, request: Request) {
        if self.requests.send(request).is_ok() {
            let _ = self.bell.write(1);
        }
    }
}
