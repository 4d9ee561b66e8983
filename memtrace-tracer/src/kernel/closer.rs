//! Closes links in the background. The kernel waits out a grace period for each, which takes up to
//! 100 ms, and those waits can overlap.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;

use super::slots::TraceSlot;

/// Threads are started as links come, up to this many, and end when none is left.
const MAX_THREADS: usize = 64;

#[derive(Default)]
struct Queue {
    /// Each link keeps its slot from being reused until the link is closed.
    links: VecDeque<(OwnedFd, Arc<TraceSlot>)>,
    threads: usize,
}

#[derive(Default)]
struct Shared {
    queue: Mutex<Queue>,
    thread_ended: Condvar,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn close(self: &Arc<Self>, link: OwnedFd, slot: Arc<TraceSlot>) {
        let mut queue = self.lock();
        queue.links.push_back((link, slot));
        if queue.threads < MAX_THREADS {
            queue.threads += 1;
            drop(queue);
            let shared = Arc::clone(self);
            if thread::Builder::new().name("closer".into()).spawn(move || shared.work()).is_err() {
                self.work();
            }
        }
    }

    fn work(&self) {
        let mut queue = self.lock();
        while let Some(link) = queue.links.pop_front() {
            drop((queue, link));
            queue = self.lock();
        }
        queue.threads -= 1;
        self.thread_ended.notify_all();
    }
}

/// Dropping the closer waits until every link that has been dropped is closed.
#[derive(Default)]
pub(super) struct Closer(Arc<Shared>);

impl Closer {
    pub(super) fn links(&self, slot: &Arc<TraceSlot>) -> Links {
        Links { fds: Vec::new(), slot: Arc::clone(slot), closer: Arc::clone(&self.0) }
    }
}

impl Drop for Closer {
    fn drop(&mut self) {
        drop(self.0.thread_ended.wait_while(self.0.lock(), |queue| queue.threads > 0));
    }
}

/// Attached programs, which come off when this is dropped.
pub(crate) struct Links {
    /// Each link comes with whether it reports returns.
    fds: Vec<(OwnedFd, bool)>,
    slot: Arc<TraceSlot>,
    closer: Arc<Shared>,
}

impl Links {
    pub(super) fn add(&mut self, link: OwnedFd, reports_returns: bool) {
        self.fds.push((link, reports_returns));
    }

    /// Takes the links off, and returns only when that is done.
    pub(crate) fn close_now(mut self) {
        self.fds.drain(..).rev().for_each(drop);
    }

    /// Takes off the links that report no returns, and gives back the others.
    pub(crate) fn into_returns(mut self) -> Self {
        let fds = self.fds.extract_if(.., |(_, reports_returns)| *reports_returns).collect();
        Self { fds, slot: Arc::clone(&self.slot), closer: Arc::clone(&self.closer) }
    }
}

impl Drop for Links {
    fn drop(&mut self) {
        self.fds.drain(..).rev().for_each(|(fd, _)| self.closer.close(fd, Arc::clone(&self.slot)));
    }
}
