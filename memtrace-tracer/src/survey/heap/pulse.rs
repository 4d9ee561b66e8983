//! Tells whoever waits for a scan how far it has come, and lets them interrupt it.

use std::cell::Cell;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use memtrace_profile::survey::heap::Progress;

use super::failure::{Result, ScanFailure};

const INTERVAL: Duration = Duration::from_millis(100);
/// The clock is read after this many bytes of work.
const STRIDE_BYTES: u64 = 4 << 20;

pub(super) type Observer<'a> = &'a dyn Fn(Progress) -> ControlFlow<()>;

pub(super) struct Pulse<'a> {
    observer: Observer<'a>,
    step: Cell<&'static str>,
    pass: Cell<u32>,
    /// The bytes of this step that are done, and those that it has in all.
    done: Cell<u64>,
    total: Cell<u64>,
    /// What `done` is at the next look at the clock.
    next_look: Cell<u64>,
    told_at: Cell<Option<Instant>>,
    is_interrupted: Cell<bool>,
}

impl<'a> Pulse<'a> {
    pub(super) fn new(observer: Observer<'a>) -> Self {
        let (step, done, total, next_look, told_at, is_interrupted) = Default::default();
        Self { observer, step, pass: Cell::new(1), done, total, next_look, told_at, is_interrupted }
    }

    pub(super) fn set_pass(&self, pass: u32) {
        self.pass.set(pass);
    }

    pub(super) fn begin(&self, step: &'static str, total_bytes: u64) -> Result<()> {
        self.step.set(step);
        self.total.set(total_bytes);
        self.done.set(0);
        self.look()
    }

    /// Counts work that has been done. Once this has failed, it always does.
    #[inline]
    pub(super) fn advance(&self, bytes: u64) -> Result<()> {
        self.done.update(|done| done.saturating_add(bytes));
        if self.done.get() < self.next_look.get() { Ok(()) } else { self.look() }
    }

    #[cold]
    fn look(&self) -> Result<()> {
        if self.told_at.get().is_none_or(|at| at.elapsed() >= INTERVAL) {
            self.told_at.set(Some(Instant::now()));
            let step = match self.pass.get() {
                1 => self.step.get().to_owned(),
                pass => format!("Pass {pass}: {}", self.step.get().to_lowercase()),
            };
            let share = (self.done.get() as f64 / self.total.get().max(1) as f64).min(1.0);
            let is_stopped = (self.observer)(Progress { step, share }).is_break();
            self.is_interrupted.update(|was| was || is_stopped);
        }
        if self.is_interrupted.get() {
            self.next_look.set(0);
            return Err(ScanFailure::Interrupted);
        }
        self.next_look.set(self.done.get().saturating_add(STRIDE_BYTES));
        Ok(())
    }
}
