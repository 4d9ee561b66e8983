//! Asking things of the tracer from other threads.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Weak};
use std::time::Duration;

use memtrace_profile::trace::TraceId;

use super::message::{Mailbox, Message};
use crate::family::{Answer, Event};
use crate::model::{AttachError, AttachFailure, Pid, Policy, ReleaseScope, TraceFacts};
use crate::target::Process;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Freshness {
    /// All that had been traced when the question was asked has been handed to the store.
    Current,
    /// Some of that is still being inspected, named or stored.
    Behind,
}

/// For as long as this is kept, even an idle trace hands in each tick at once.
pub struct Attention {
    _audience: Option<Arc<()>>,
}

#[derive(Clone)]
pub struct TracerHandle {
    mailbox: Mailbox,
    /// Queries have a queue of their own, which outlasts the loop until the last tick is stored.
    queries: Sender<Sender<()>>,
    audience: Weak<()>,
}

impl TracerHandle {
    pub(super) fn new(mailbox: Mailbox, queries: Sender<Sender<()>>, audience: Weak<()>) -> Self {
        Self { mailbox, queries, audience }
    }

    pub fn pay_attention(&self) -> Attention {
        Attention { _audience: self.audience.upgrade() }
    }

    /// Detaches from everything, and stores that last moment.
    pub fn stop(&self) {
        self.mailbox.send(Message::Family(Event::Stop));
    }

    /// Waits until what has been traced so far is in the store, but no longer than `patience`.
    pub fn flush(&self, patience: Duration) -> Freshness {
        let (query, stored) = mpsc::channel();
        // The queue is gone only once everything has been stored, and the query is dropped at once then.
        let _ = self.queries.send(query);
        self.mailbox.ring();
        match stored.recv_timeout(patience) {
            Err(RecvTimeoutError::Timeout) => Freshness::Behind,
            Ok(()) | Err(RecvTimeoutError::Disconnected) => Freshness::Current,
        }
    }

    /// Returns once the probes are live. For a process that is being traced, it brings the policy up to date.
    pub fn trace(&self, process: &Process, policy: Policy) -> Result<(), AttachError> {
        outcome_of_trace(process.pid(), self.ask_to_trace(process, policy).recv().ok())
    }

    pub(super) fn ask_to_trace(&self, process: &Process, policy: Policy) -> Receiver<Answer> {
        let ((reply, answer), pid) = (mpsc::channel(), process.pid());
        // The ID of a process that has exited may have gone to a stranger.
        match process.has_exited() {
            true => _ = reply.send(Answer::Traced(Err(AttachError::new(pid, AttachFailure::Gone)))),
            false => self.mailbox.send(Message::Trace(pid, policy, reply)),
        }
        answer
    }

    /// What a survey needs of a trace. It is `None` if the trace has ended, or is too far behind.
    pub(super) fn facts(&self, id: TraceId) -> Option<TraceFacts> {
        let (reply, answer) = mpsc::channel();
        self.mailbox.send(Message::Survey(id, reply));
        answer.recv_timeout(Duration::from_secs(1)).ok()
    }

    /// Stops tracing a process, and leaves it as it was found. Returns whether it was traced.
    pub fn release(&self, pid: Pid, scope: ReleaseScope) -> bool {
        let (reply, answer) = mpsc::channel();
        self.mailbox.send(Message::Release(pid, scope, reply));
        answer.recv() == Ok(Answer::Released { was_traced: true })
    }
}

/// A request gets no answer if the loop ends first.
pub(super) fn outcome_of_trace(pid: Pid, answer: Option<Answer>) -> Result<(), AttachError> {
    match answer {
        Some(Answer::Traced(outcome)) => outcome,
        Some(Answer::Released { .. }) | None => Err(AttachError::new(pid, AttachFailure::Stopping)),
    }
}
