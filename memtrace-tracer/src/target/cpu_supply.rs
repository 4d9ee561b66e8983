//! How much of one core a process can really get, and how often it is given one.
//!
//! Its cgroup's quota sets a limit. And while its threads wait for a CPU, it could not have had more
//! than it got. That covers its affinity, a full machine, and a quota that it shares with others.

use std::collections::BTreeMap;
use std::fs;
use std::time::{Duration, Instant};

use super::cgroup::Cgroup;
use super::process::Process;
use crate::model::Pid;

/// Reading one thread's figures takes about 15 µs, in which the process may have wanted that CPU. So the
/// pause between readings is this long for each thread at first, and then doubles up to a limit.
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const MAX_PAUSE: Duration = Duration::from_millis(16);
/// A quota can be changed, and a process can be moved to another cgroup.
const QUOTA_LIFETIME: Duration = Duration::from_secs(2);

/// The scheduler's running totals for one thread.
#[derive(Clone, Copy, Default)]
struct Schedule {
    waited: Duration,
    /// The number of times that it was put on a CPU.
    switches: u64,
}

pub(crate) struct CpuSupply {
    quota: f64,
    quota_read_at: Instant,
    /// Each thread's totals at the last reading.
    threads: BTreeMap<Pid, Schedule>,
    cpu: Duration,
    read_at: Instant,
    pause_per_thread: Duration,
    /// The share of a core that the process got or left unused, between the last two readings.
    share: f64,
    switches_per_second: f64,
}

impl CpuSupply {
    pub(crate) fn new(process: &Process) -> Self {
        let (now, cpu) = (Instant::now(), process.cpu_time().unwrap_or_default());
        Self {
            quota: quota(process),
            quota_read_at: now,
            threads: schedules(process),
            cpu,
            read_at: now,
            pause_per_thread: FIRST_PAUSE,
            share: 1.0,
            switches_per_second: 0.0,
        }
    }

    /// The share of one core that the process can get, which is never more than all of it.
    pub(crate) fn cores(&self) -> f64 {
        self.share.min(self.quota).clamp(0.001, 1.0)
    }

    /// How often one of its threads was put on a CPU, between the last two readings.
    pub(crate) fn switches_per_second(&self) -> f64 {
        self.switches_per_second
    }

    /// Reads the figures again, unless that was done a moment ago. The process has used `cpu` by now.
    pub(crate) fn refresh(&mut self, process: &Process, cpu: Duration) {
        let now = Instant::now();
        if now - self.quota_read_at > QUOTA_LIFETIME {
            (self.quota, self.quota_read_at) = (quota(process), now);
        }
        let elapsed = now - self.read_at;
        if elapsed < self.pause_per_thread * self.threads.len().max(1) as u32 {
            return;
        }
        self.pause_per_thread = (self.pause_per_thread * 2).min(MAX_PAUSE);
        let earlier = std::mem::replace(&mut self.threads, schedules(process));
        let (mut waited, mut switches) = (Duration::ZERO, 0);
        for (thread, schedule) in &self.threads {
            let before = earlier.get(thread).copied().unwrap_or_default();
            waited += schedule.waited.saturating_sub(before.waited);
            switches += schedule.switches.saturating_sub(before.switches);
        }
        self.switches_per_second = switches as f64 / elapsed.as_secs_f64();
        let got = cpu.saturating_sub(self.cpu);
        self.share = elapsed.saturating_sub(waited).max(got).div_duration_f64(elapsed);
        (self.cpu, self.read_at) = (cpu, now);
    }
}

fn quota(process: &Process) -> f64 {
    Cgroup::of(process).cpu_quota(process).unwrap_or(1.0)
}

/// A kernel without `CONFIG_SCHED_INFO` keeps no such totals.
fn schedules(process: &Process) -> BTreeMap<Pid, Schedule> {
    let schedule = |thread: Pid| {
        let text =
            fs::read_to_string(format!("/proc/{}/task/{thread}/schedstat", process.pid())).ok()?;
        let mut figures = text.split_whitespace().skip(1).map_while(|it| it.parse().ok());
        let waited = Duration::from_nanos(figures.next()?);
        Some((thread, Schedule { waited, switches: figures.next()? }))
    };
    process.threads().unwrap_or_default().into_iter().filter_map(schedule).collect()
}
