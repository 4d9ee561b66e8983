//! A thread of a launched command that stands still until the tracer has dealt with it.

use std::sync::mpsc::{self, Sender};

use anyhow::{Context, Result};

use crate::model::Pid;

/// Work for a stopped thread, to be done on the thread of ours that traces it.
type Job = Box<dyn FnOnce(Pid) -> Result<()> + Send>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HoldCause {
    Forked,
    Executed,
    /// The thread got the signal that the kernel's program sends for new code, or one like it.
    MappedCode,
    /// The thread got the stop that the kernel's program sends for a copy of probed code, or one like it.
    CopiedCode,
    ThreadExiting(Pid),
}

enum Order {
    Run(Job, Sender<Result<()>>),
    SwallowSignal,
}

/// The thread goes on when this is dropped.
pub(crate) struct Hold {
    pid: Pid,
    cause: HoldCause,
    orders: Sender<Order>,
}

impl Hold {
    /// Gives `tracer` a hold on a stopped `thread` of the process `pid`, and does the jobs that come
    /// back until the hold is dropped. Returns whether the signal that stopped it was the tracer's.
    pub(super) fn offer(
        pid: Pid,
        thread: Pid,
        cause: HoldCause,
        tracer: impl FnOnce(Self),
    ) -> bool {
        let (orders, incoming) = mpsc::channel();
        tracer(Self { pid, cause, orders });
        let mut is_ours = false;
        for order in incoming {
            match order {
                Order::Run(job, done) => _ = done.send(job(thread)),
                Order::SwallowSignal => is_ours = true,
            }
        }
        is_ours
    }

    pub(crate) fn pid(&self) -> Pid {
        self.pid
    }

    pub(crate) fn cause(&self) -> HoldCause {
        self.cause
    }

    /// Has a job done by the thread that has the process under ptrace, since no other may work on it.
    pub(super) fn run(&self, job: Job) -> Result<()> {
        let (done, outcome) = mpsc::channel();
        let _ = self.orders.send(Order::Run(job, done));
        outcome.recv().context("it is no longer held")?
    }

    /// Keeps the signal that stopped the thread from being delivered to it.
    pub(crate) fn swallow_signal(&self) {
        let _ = self.orders.send(Order::SwallowSignal);
    }
}
