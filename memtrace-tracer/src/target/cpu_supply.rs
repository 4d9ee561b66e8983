//! How much of one core a process can really get.
//!
//! Its cgroup's quota sets a limit. And while its threads wait for a CPU, it could not have had more
//! than it got. That covers its affinity, a full machine, and a quota that it shares with others.

use std::collections::BTreeMap;
use std::fs;
use std::time::{Duration, Instant};

use super::cgroup::Cgroup;
use super::process::Process;
use crate::model::Pid;

/// Reading one thread's figures takes about 10 µs. They are read no more often than this for each
/// thread, which keeps that to half a percent of a core.
const PAUSE_PER_THREAD: Duration = Duration::from_millis(2);
/// A quota can be changed, and a process can be moved to another cgroup.
const QUOTA_LIFETIME: Duration = Duration::from_secs(2);

pub(crate) struct CpuSupply {
    quota: f64,
    quota_read_at: Instant,
    /// How long each thread had waited for a CPU, at the last reading.
    waits: BTreeMap<Pid, Duration>,
    cpu: Duration,
    read_at: Instant,
    /// The share of a core that the process got or left unused, between the last two readings.
    share: f64,
}

impl CpuSupply {
    pub(crate) fn new(process: &Process) -> Self {
        let (now, cpu) = (Instant::now(), process.cpu_time().unwrap_or_default());
        let (quota, waits) = (quota(process), waits(process));
        Self { quota, quota_read_at: now, waits, cpu, read_at: now, share: 1.0 }
    }

    /// The share of one core that the process can get, which is never more than all of it.
    pub(crate) fn cores(&self) -> f64 {
        self.share.min(self.quota).clamp(0.001, 1.0)
    }

    /// Reads the figures again, unless that was done a moment ago. The process has used `cpu` by now.
    pub(crate) fn refresh(&mut self, process: &Process, cpu: Duration) {
        let now = Instant::now();
        let elapsed = now - self.read_at;
        if elapsed < PAUSE_PER_THREAD * self.waits.len().max(1) as u32 {
            return;
        }
        if now - self.quota_read_at > QUOTA_LIFETIME {
            (self.quota, self.quota_read_at) = (quota(process), now);
        }
        let before = std::mem::replace(&mut self.waits, waits(process));
        let waited = (self.waits.iter()).map(|(thread, wait)| {
            wait.saturating_sub(before.get(thread).copied().unwrap_or_default())
        });
        let got = cpu.saturating_sub(self.cpu);
        self.share = elapsed.saturating_sub(waited.sum()).max(got).div_duration_f64(elapsed);
        (self.cpu, self.read_at) = (cpu, now);
    }
}

fn quota(process: &Process) -> f64 {
    Cgroup::of(process).cpu_quota(process).unwrap_or(1.0)
}

/// A kernel without `CONFIG_SCHED_INFO` tells of no waits.
fn waits(process: &Process) -> BTreeMap<Pid, Duration> {
    let wait = |thread: Pid| {
        let figures =
            fs::read_to_string(format!("/proc/{}/task/{thread}/schedstat", process.pid()));
        Some((thread, Duration::from_nanos(figures.ok()?.split(' ').nth(1)?.parse().ok()?)))
    };
    process.threads().unwrap_or_default().into_iter().filter_map(wait).collect()
}
