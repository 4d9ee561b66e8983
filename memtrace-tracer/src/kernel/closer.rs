//! Closes links in the background. The kernel waits out a grace period for each, which takes up to
//! 100 ms, and those waits can overlap.

use std::os::fd::OwnedFd;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use super::slots::TraceSlot;

const THREADS: usize = 64;

type Job = (OwnedFd, Arc<TraceSlot>);

/// Dropping the closer waits for every link to be closed, so the links must be dropped first.
pub(super) struct Closer {
    jobs: Option<Sender<Job>>,
    threads: Vec<JoinHandle<()>>,
}

impl Closer {
    pub(super) fn start() -> std::io::Result<Self> {
        let (jobs, queue) = mpsc::channel::<Job>();
        let queue = Arc::new(Mutex::new(queue));
        let threads = (0..THREADS).map(|_| {
            let queue = Arc::clone(&queue);
            let next = move || queue.lock().ok()?.recv().ok();
            thread::Builder::new()
                .name("closer".into())
                .spawn(move || std::iter::from_fn(next).for_each(drop))
        });
        Ok(Self { jobs: Some(jobs), threads: threads.collect::<Result<_, _>>()? })
    }

    pub(super) fn links(&self, slot: &Arc<TraceSlot>) -> Links {
        Links { fds: Vec::new(), slot: Arc::clone(slot), closer: self.jobs.clone() }
    }
}

impl Drop for Closer {
    fn drop(&mut self) {
        self.jobs = None;
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

/// Attached programs, which come off when this is dropped.
pub(crate) struct Links {
    fds: Vec<OwnedFd>,
    slot: Arc<TraceSlot>,
    closer: Option<Sender<Job>>,
}

impl Links {
    pub(super) fn add(&mut self, link: OwnedFd) {
        self.fds.push(link);
    }
}

impl Drop for Links {
    fn drop(&mut self) {
        if let Some(closer) = &self.closer {
            // If the closer is gone, the error carries the link, and dropping that closes it.
            self.fds.drain(..).rev().for_each(|fd| drop(closer.send((fd, Arc::clone(&self.slot)))));
        }
    }
}
