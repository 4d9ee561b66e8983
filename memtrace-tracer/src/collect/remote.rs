//! Asking things of the tracer from other threads.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::process::Pid;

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
    Hold(Pid, Hold, Sender<bool>),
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

    /// Waits until the process may go on. Returns false if the stop was none of our doing.
    pub(crate) fn hold(&self, pid: Pid, reason: Hold) -> bool {
        let (reply, answer) = mpsc::channel();
        self.send(Request::Hold(pid, reason, reply));
        answer.recv().unwrap_or(false)
    }

    fn send(&self, request: Request) {
        if self.requests.send(request).is_ok() {
            let _ = self.bell.write(1);
        }
    }
}
