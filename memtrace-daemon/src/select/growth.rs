//! From a process's resident memory alone: is it growing, or has it settled?
//!
//! Growth is counted in steps, each a new high. That finds a leak of any speed, and a sawtooth takes
//! none after its first tooth.

use std::time::{Duration, Instant};

const MIN_STEP_BYTES: u64 = 256 << 10;
/// It takes so many steps, over so long, and together this much, to be growing.
const STEPS: u32 = 4;
const MIN_SPAN: Duration = Duration::from_secs(6);
const MIN_GROWTH_BYTES: u64 = 2 << 20;
/// Steps further apart than this have nothing to do with each other.
const MAX_PAUSE: Duration = Duration::from_secs(1800);
/// It has settled after this long without a step, or three times its longest pause.
const MIN_CALM: Duration = Duration::from_secs(60);

pub(super) struct Growth {
    high: u64,
    /// The most that it has held in the present run of steps, or of calm.
    recent_high: u64,
    /// Where the present run of steps began.
    base: u64,
    steps: u32,
    first_step: Instant,
    last_step: Instant,
    longest_pause: Duration,
    is_growing: bool,
}

impl Growth {
    pub(super) fn new(bytes: u64, now: Instant) -> Self {
        Self {
            high: bytes,
            recent_high: bytes,
            base: bytes,
            steps: 0,
            first_step: now,
            last_step: now,
            longest_pause: Duration::ZERO,
            is_growing: false,
        }
    }

    pub(super) fn is_growing(&self) -> bool {
        self.is_growing
    }

    pub(super) fn has_moved_lately(&self, now: Instant) -> bool {
        now - self.last_step < MIN_SPAN
    }

    /// Returns whether that was a step.
    pub(super) fn observe(&mut self, bytes: u64, now: Instant) -> bool {
        self.recent_high = self.recent_high.max(bytes);
        let pause = now - self.last_step;
        let patience = if self.is_growing {
            (3 * self.longest_pause).clamp(MIN_CALM, MAX_PAUSE)
        } else {
            MAX_PAUSE
        };
        if pause > patience {
            // A high that it has long since left would hide the next leak.
            *self = Self { recent_high: bytes, ..Self::new(self.recent_high, now) };
        }
        if bytes < self.high + MIN_STEP_BYTES.max(self.high / 1000) {
            return false;
        }
        match self.steps {
            0 => self.first_step = now,
            _ => self.longest_pause = self.longest_pause.max(pause),
        }
        (self.high, self.steps, self.last_step) = (bytes, self.steps + 1, now);
        self.is_growing |= self.steps >= STEPS
            && now - self.first_step >= MIN_SPAN
            && bytes - self.base >= MIN_GROWTH_BYTES;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds of an hour in which it counts as growing.
    fn growing(megabytes: fn(f64) -> f64) -> Vec<u64> {
        let (start, bytes) = (Instant::now(), |second| (megabytes(second as f64) * 1e6) as u64);
        let mut growth = Growth::new(bytes(0), start);
        let seconds = (0..3600).step_by(2).filter(|&second| {
            growth.observe(bytes(second), start + Duration::from_secs(second));
            growth.is_growing()
        });
        seconds.collect()
    }

    #[test]
    fn a_leak_is_caught_at_any_speed_and_let_go_when_it_stops() {
        let fast = growing(|second| 50.0 + second.min(100.0));
        assert_eq!((fast[0], fast[fast.len() - 1]), (8, 160));
        let slow = growing(|second| 50.0 + second / 360.0);
        assert!(slow[0] < 900 && slow.len() as u64 == (3600 - slow[0]) / 2);
    }

    #[test]
    fn a_start_a_step_and_a_sawtooth_are_not_growth() {
        assert_eq!(growing(|second| 100.0 * second.min(4.0)), [0; 0]);
        assert_eq!(growing(|second| if second < 500.0 { 50.0 } else { 500.0 }), [0; 0]);
        assert!(growing(|second| 50.0 + second % 30.0).iter().all(|&second| second < 100));
    }
}
