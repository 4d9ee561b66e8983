//! Follows one process's memory from outside, to tell when it is worth tracing.

use std::time::Instant;

use memtrace_tracer::{Process, Resident};

use super::growth::Growth;
use super::rules::Identity;

/// How full a cgroup is when it is near its limit, and when it no longer is.
const NEAR: f64 = 0.8;
const CLEAR: f64 = 0.7;
/// A process with less than this share of the limit, or these bytes, is not to blame for it.
const MIN_SHARE: f64 = 0.05;
const MIN_BYTES: u64 = 4 << 20;

pub(super) struct Meter {
    resident: Resident,
    anonymous_bytes: u64,
    pub(super) growth: Growth,
    pub(super) is_near_limit: bool,
}

impl Meter {
    pub(super) fn new(process: &Process, identity: &Identity) -> Option<Self> {
        let resident = Resident::open(process).ok()?;
        let (_, anonymous_bytes) = resident.read()?;
        let growth = Growth::new(anonymous_bytes, Instant::now());
        let mut meter = Self { resident, anonymous_bytes, growth, is_near_limit: false };
        meter.check_limit(process, identity);
        Some(meter)
    }

    /// Returns false if there is nothing to read.
    pub(super) fn read(&mut self, now: Instant, process: &Process, identity: &Identity) -> bool {
        let Some((_, anonymous_bytes)) = self.resident.read() else { return false };
        self.anonymous_bytes = anonymous_bytes;
        if self.growth.observe(anonymous_bytes, now) {
            self.check_limit(process, identity);
        }
        true
    }

    pub(super) fn check_limit(&mut self, process: &Process, identity: &Identity) {
        let threshold = if self.is_near_limit { CLEAR } else { NEAR };
        self.is_near_limit = self.anonymous_bytes >= MIN_BYTES
            && identity.cgroup.fullness(process).is_some_and(|(share, limit)| {
                share >= threshold && self.anonymous_bytes as f64 >= MIN_SHARE * limit as f64
            });
    }
}
