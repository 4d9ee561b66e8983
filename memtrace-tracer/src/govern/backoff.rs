//! Spaces out the attempts to put in a gate that has been refused.

use std::time::{Duration, Instant};

/// After a refusal, the next attempt waits this long, and each later one twice as long.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_secs(300);

#[derive(Clone, Copy)]
pub(crate) struct Backoff {
    next_attempt: Instant,
    pause: Duration,
}

impl Backoff {
    /// The first attempt is due at once.
    pub(crate) fn new(now: Instant) -> Self {
        Self { next_attempt: now, pause: FIRST_PAUSE }
    }

    pub(crate) fn is_due(&self, now: Instant) -> bool {
        now >= self.next_attempt
    }

    pub(crate) fn put_off(&mut self, now: Instant) {
        self.next_attempt = now + self.pause;
        self.pause = (self.pause * 2).min(MAX_PAUSE);
    }
}
