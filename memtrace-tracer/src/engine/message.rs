//! What other threads tell the loop, and how they wake it.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};

use memtrace_common::ledger::StackHash;
use memtrace_profile::trace::TraceId;
use nix::sys::eventfd::{EfdFlags, EventFd};

use super::inbox::Batch;
use crate::family::{self, Answer};
use crate::model::{Pid, Policy, ReleaseScope, TraceFacts};
use crate::target::Hold;
use crate::trace::{Report, Trace};

pub(super) enum Message {
    Trace(Pid, Policy, Sender<Answer>),
    Release(Pid, ReleaseScope, Sender<Answer>),
    Hold(Hold),
    /// Something has happened that only the family needs to know.
    Family(family::Event),
    AllocatorStacks(TraceId, Vec<StackHash>),
    Survey(TraceId, Sender<TraceFacts>),
    Returned(Visit),
    /// Housekeeping has finished, and has freed this many entries of the table of blocks.
    Tidied(std::io::Result<u64>),
    WorkerPanicked,
}

/// What comes back from a worker that has had a trace.
pub(super) struct Visit {
    pub(super) id: TraceId,
    /// There is no trace if it has finished, or could not be attached.
    pub(super) trace: Option<Box<Trace>>,
    pub(super) reports: Vec<Report>,
    /// The inputs that there was no time for.
    pub(super) unread: Batch,
}

/// The sending end of the loop's queue. Once the loop has ended, a message is simply dropped.
#[derive(Clone)]
pub(super) struct Mailbox {
    messages: Sender<Message>,
    bell: Arc<EventFd>,
}

impl Mailbox {
    pub(super) fn new() -> nix::Result<(Self, Receiver<Message>)> {
        let (messages, receiver) = mpsc::channel();
        let bell = Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?);
        Ok((Self { messages, bell }, receiver))
    }

    pub(super) fn send(&self, message: Message) {
        self.send_quietly(message);
        self.ring();
    }

    /// Leaves a message for the next time that the loop wakes.
    pub(super) fn send_quietly(&self, message: Message) {
        let _ = self.messages.send(message);
    }

    pub(super) fn ring(&self) {
        // The counter could fail only by overflowing, and then the loop is being woken anyway.
        let _ = self.bell.write(1);
    }

    /// This is readable from a ring until [`Self::silence`].
    pub(super) fn bell(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }

    pub(super) fn silence(&self) {
        let _ = self.bell.read();
    }
}
