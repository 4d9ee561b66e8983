//! The CPU time that memtrace itself takes, by which it paces its work on a target.

use std::time::Duration;

use nix::time::ClockId;

/// The CPU time of the calling thread.
pub(crate) fn thread_cpu_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from).unwrap_or_default()
}
