//! Follows one process's memory from outside, to tell when it is worth tracing.

use std::time::Instant;

use memtrace_tracer::{Footprint, Process, Watch};

use super::growth::Growth;
use super::rules::Identity;

/// How full a cgroup is when it is near its limit, and when it no longer is.
const NEAR: f64 = 0.8;
const CLEAR: f64 = 0.7;
/// A process with less than this share of the limit, or these bytes, is not to blame for it.
const MIN_SHARE: f64 = 0.05;
const MIN_BYTES: u64 = 4 << 20;

pub(super) struct Meter {
    footprint: Footprint,
    bytes: u64,
    pub(super) growth: Growth,
    pub(super) is_near_limit: bool,
}

impl Meter {
    pub(super) fn new(process: &Process, identity: &Identity) -> Option<Self> {
        let mut footprint = Footprint::open(process).ok()?;
        let bytes = footprint.read(process)?;
        let growth = Growth::new(bytes, Instant::now());
        let mut meter = Self { footprint, bytes, growth, is_near_limit: false };
        meter.check_limit(process, identity);
        Some(meter)
    }

    /// Returns false if there is nothing to read.
    pub(super) fn read(
        &mut self,
        now: Instant,
        process: &Process,
        identity: &Identity,
        watch: Option<&Watch>,
    ) -> bool {
        let Some(bytes) = self.footprint.read(process) else { return false };
        // The kernel does not say which process filled a tmpfs or a socket, so that counts for each in the cgroup.
        self.bytes = bytes
            + watch.map_or(0, Watch::beside_bytes).saturating_sub(self.footprint.shared_bytes());
        if self.growth.observe(self.bytes, now) {
            self.check_limit(process, identity);
        }
        true
    }

    pub(super) fn check_limit(&mut self, process: &Process, identity: &Identity) {
        let threshold = if self.is_near_limit { CLEAR } else { NEAR };
        self.is_near_limit = self.bytes >= MIN_BYTES
            && identity.cgroup.fullness(process).is_some_and(|(share, limit)| {
                share >= threshold && self.bytes as f64 >= MIN_SHARE * limit as f64
            });
    }
}
