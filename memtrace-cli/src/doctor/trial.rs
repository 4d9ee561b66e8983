//! Traces a process and its descendants for a moment, to learn what that costs each of them.

use std::collections::BTreeMap;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use memtrace_profile::record::Account;
use memtrace_profile::trace::{Flows, Trace};
use memtrace_tracer::{Budget, Pid, Process, Tracer, descendants};

/// The processes are watched untraced for this long, and a busy one is traced for no longer.
const SHORT: Duration = Duration::from_millis(300);
const LONG: Duration = Duration::from_secs(1);
/// A process that uses less than this share of a core is quiet, and a cost below it delays nothing.
const QUIET: f64 = 0.05;
/// The probes' cost is known only to about this share of a process's time. So where its own work takes
/// less than that, the trial cannot tell how much less.
const RESOLUTION: f64 = 0.25;

pub(super) struct Trial {
    /// The process that the user named comes first.
    processes: Vec<Process>,
    /// The share of a core that each one uses untraced.
    untraced: BTreeMap<Pid, f64>,
}

/// How one process fared.
#[derive(Default)]
pub(super) struct Outcome {
    trace: Trace,
    flows: Flows,
    overhead: f64,
    allocations: u64,
    /// The shares of a core that the process used before the trial, and during it.
    untraced: f64,
    traced: f64,
}

impl Trial {
    pub(super) fn new(root: Process, with_children: bool) -> Self {
        let children = with_children.then(|| descendants(root.pid())).and_then(Result::ok);
        let children = children.into_iter().flatten().flat_map(|(pid, _)| Process::open(pid));
        let processes: Vec<Process> = std::iter::once(root).chain(children).collect();
        Self { untraced: cpu_shares(&processes, SHORT), processes }
    }

    pub(super) fn root(&self) -> &Process {
        &self.processes[0]
    }

    pub(super) fn processes(&self) -> impl Iterator<Item = &Process> {
        self.processes.iter()
    }

    pub(super) fn duration(&self) -> Duration {
        if self.untraced.values().any(|&share| share > QUIET) { SHORT } else { LONG }
    }

    /// Runs a tracer that follows the root already. The root's outcome comes first, and then the costliest.
    pub(super) fn run(&self, tracer: Tracer) -> Result<Vec<Outcome>> {
        let mut outcomes = BTreeMap::<Pid, Outcome>::new();
        let traced = thread::scope(|scope| {
            let shares = scope.spawn(|| cpu_shares(&self.processes, self.duration()));
            tracer.run(|tick| {
                for update in tick.updates {
                    let outcome = outcomes.entry(Pid(update.trace.pid)).or_default();
                    let heap =
                        update.changes.iter().filter(|(account, _)| *account == Account::Heap);
                    outcome.allocations +=
                        heap.map(|(_, change)| change.allocated.objects).sum::<u64>();
                    if let Some(point) = update.point {
                        outcome.flows.add(&point.flows);
                        outcome.overhead = outcome.overhead.max(point.levels.overhead);
                    }
                    outcome.trace = update.trace;
                }
                Ok(())
            })?;
            anyhow::Ok(shares.join().unwrap_or_default())
        })?;
        let measured = outcomes.into_iter().filter_map(|(pid, outcome)| {
            let (&untraced, traced) = (self.untraced.get(&pid)?, traced.get(&pid).copied());
            Some(Outcome { untraced, traced: traced.unwrap_or(untraced), ..outcome })
        });
        let mut outcomes: Vec<Outcome> = measured.collect();
        outcomes.sort_by_key(|it| (it.trace.pid != self.root().pid().0, !it.flows.overhead_ns));
        Ok(outcomes)
    }
}

/// Waits for `duration`, and returns the share of a core that each process has used meanwhile.
fn cpu_shares(processes: &[Process], duration: Duration) -> BTreeMap<Pid, f64> {
    let (begun, before) = (Instant::now(), Vec::from_iter(processes.iter().map(Process::cpu_time)));
    thread::sleep(duration);
    let share = |(process, before): (&Process, std::io::Result<Duration>)| {
        let used = process.cpu_time().ok()?.saturating_sub(before.ok()?);
        Some((process.pid(), used.div_duration_f64(begun.elapsed())))
    };
    processes.iter().zip(before).filter_map(share).collect()
}

impl Outcome {
    pub(super) fn trace(&self) -> &Trace {
        &self.trace
    }

    fn per_second(&self, count: u64) -> f64 {
        count as f64 * 1000.0 / self.flows.watched_ms.max(1) as f64
    }

    pub(super) fn hits_per_second(&self) -> f64 {
        self.per_second(self.flows.probe_hits)
    }

    /// The share of a core that tracing took.
    pub(super) fn cost(&self) -> f64 {
        self.per_second(self.flows.overhead_ns) / 1e9
    }

    /// Whether direct probes slow the process's own work by more than the budget, and take so much of
    /// what the process can get that this matters.
    pub(super) fn is_too_busy(&self, Budget(budget): Budget) -> bool {
        self.cost() > (self.traced - self.cost()) * budget
            && self.overhead.max(self.cost()) > budget * Budget::STRAIN_SHARE
    }

    /// The allocations that the process makes in a second when nothing slows it, and whether that figure
    /// is only the least that it can be.
    pub(super) fn untraced_rate(&self) -> (f64, bool) {
        let (rate, own) = (self.per_second(self.allocations), self.traced - self.cost());
        if self.overhead.max(self.cost()) < QUIET {
            return (rate, false);
        }
        let least = self.traced * RESOLUTION;
        (rate * (self.untraced / own.max(least)).max(1.0), own < least)
    }
}
