//! The threads that do all slow work. There is one as long as jobs are quick, because each thread
//! costs wake-ups and a malloc arena. Another is started only when the queue has stopped moving.

use std::collections::VecDeque;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::message::{Mailbox, Message};

/// A queue from which no job has been taken for this long gets one more thread.
const STALL: Duration = Duration::from_millis(20);
const MAX_THREADS: usize = 32;
/// At the end, a job that is under way is waited for this long. It may be stuck for good.
const PATIENCE: Duration = Duration::from_secs(5);

/// A job's result goes to the loop.
type Job = Box<dyn FnOnce() -> Message + Send>;

struct Queue {
    jobs: VecDeque<Job>,
    /// When a job was last taken, or the queue last stopped being empty.
    moved_at: Instant,
    has_idle_thread: bool,
    /// Whether there are results for which the loop has not been woken.
    has_quiet_results: bool,
    is_closed: bool,
}

struct Shared {
    queue: Mutex<Queue>,
    has_work: Condvar,
    mailbox: Mailbox,
}

/// Dropping the workers drops the jobs that have not begun, and waits for the others.
pub(super) struct Workers {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

impl Workers {
    pub(super) fn new(mailbox: Mailbox) -> io::Result<Self> {
        let queue = Queue {
            jobs: VecDeque::new(),
            moved_at: Instant::now(),
            has_idle_thread: false,
            has_quiet_results: false,
            is_closed: false,
        };
        let shared =
            Arc::new(Shared { queue: Mutex::new(queue), has_work: Condvar::new(), mailbox });
        let mut workers = Self { shared, threads: Vec::new() };
        workers.add_thread().map(|()| workers)
    }

    fn add_thread(&mut self) -> io::Result<()> {
        let shared = Arc::clone(&self.shared);
        self.threads
            .push(thread::Builder::new().name("worker".into()).spawn(move || shared.work())?);
        Ok(())
    }

    /// Queues a job. Nothing begins on it until [`Self::supervise`] has been called.
    pub(super) fn submit(&self, job: impl FnOnce() -> Message + Send + 'static) {
        let mut queue = self.shared.lock();
        if queue.jobs.is_empty() {
            queue.moved_at = Instant::now();
        }
        queue.jobs.push_back(Box::new(job));
    }

    /// Sees that the queued jobs have a thread, and returns when this must be called again.
    pub(super) fn supervise(&mut self, now: Instant) -> Option<Instant> {
        let mut queue = self.shared.lock();
        if queue.jobs.is_empty() {
            return None;
        }
        let is_stalled = !queue.has_idle_thread && now >= queue.moved_at + STALL;
        if is_stalled {
            queue.moved_at = now;
        }
        drop(queue);
        self.shared.has_work.notify_one();
        self.threads.retain(|thread| !thread.is_finished());
        if is_stalled && self.threads.len() < MAX_THREADS {
            // Without another thread the jobs are only later, and the next stall tries again.
            let _ = self.add_thread();
        }
        Some(now + STALL)
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn work(&self) {
        let mut queue = self.lock();
        while !queue.is_closed {
            let job = queue.jobs.pop_front();
            // While jobs are queued the loop wakes by itself, so a burst of them needs only one ring.
            if queue.jobs.is_empty() && std::mem::take(&mut queue.has_quiet_results) {
                self.mailbox.ring();
            }
            match job {
                Some(job) => {
                    queue.moved_at = Instant::now();
                    drop(queue);
                    let result = catch_unwind(AssertUnwindSafe(job));
                    self.mailbox.send_quietly(result.unwrap_or(Message::WorkerPanicked));
                    queue = self.lock();
                    queue.has_quiet_results = true;
                }
                None if queue.has_idle_thread => return,
                None => {
                    queue.has_idle_thread = true;
                    queue = self.has_work.wait(queue).unwrap_or_else(PoisonError::into_inner);
                    queue.has_idle_thread = false;
                }
            }
        }
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        let mut queue = self.shared.lock();
        queue.is_closed = true;
        let abandoned = std::mem::take(&mut queue.jobs);
        drop((queue, abandoned));
        self.shared.has_work.notify_all();
        let deadline = Instant::now() + PATIENCE;
        while self.threads.iter().any(|thread| !thread.is_finished()) && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(1));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_job_that_is_stuck_holds_up_no_other() {
        let (mailbox, results) = Mailbox::new().unwrap();
        let mut workers = Workers::new(mailbox).unwrap();
        let (release, released) = mpsc::channel::<()>();
        workers.submit(move || Message::Tidied(Ok(released.recv().map_or(1, |()| 0))));
        workers.submit(|| Message::Tidied(Ok(2)));
        while workers.supervise(Instant::now()).is_some() {
            thread::sleep(STALL);
        }
        assert!(matches!(results.recv(), Ok(Message::Tidied(Ok(2)))));
        drop(release);
        assert!(matches!(results.recv(), Ok(Message::Tidied(Ok(1)))));
    }
}
