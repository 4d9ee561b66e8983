//! Scans the process that a user has selected, now.

use std::cmp::Reverse;
use std::ops::ControlFlow;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use memtrace_binary::DebugSearch;
use memtrace_common::ledger::StackHash;
use memtrace_profile::query::{Filter, ScanRequest};
use memtrace_profile::survey::heap::{Call, Progress};
use memtrace_profile::survey::{Kind, Series, Subject};
use memtrace_profile::time;
use memtrace_profile::trace::TraceId;

use super::allowance::Allowance;
use super::failure::ScanFailure;
use super::group::samples::{Sample, Trace};
use super::notices;
use super::process::LiveTarget;
use super::pulse::Pulse;
use super::scan::Scan;
use crate::model::Pid;
use crate::survey::acquaintance::Acquaintance;
use crate::survey::group::anonymous_bytes;
use crate::survey::live::{describe, explain_failure, of_process};
use crate::survey::process::{Depth, Request};
use crate::target::{Process, all_processes, open_regular};

/// A note names this many of the processes that match and are not scanned.
const MAX_NAMED: usize = 16;

struct KnownTrace<'a>(&'a dyn Acquaintance, TraceId);

impl Trace for KnownTrace<'_> {
    fn each_sample(&self, visit: &mut dyn FnMut(Sample)) {
        self.0.each_sample(self.1, visit);
    }

    fn calls(&self, stacks: &[StackHash]) -> Vec<Vec<Call>> {
        self.0.calls(self.1, stacks)
    }
}

/// Scans the heap of the largest process that the request selects. The result is one survey. `observer` is told
/// of the progress several times a second, and can interrupt the scan.
pub fn scan_now(
    request: &ScanRequest,
    known: &dyn Acquaintance,
    observer: &dyn Fn(Progress) -> ControlFlow<()>,
) -> Result<Series> {
    let (process, others) = choose(&request.filter, known)?;
    let (pid, at_ms, traced) = (process.pid(), time::now(), known.trace(process.pid()));
    ensure!(!process.is_32_bit(), "pid {pid} is a 32-bit program, whose heap memtrace cannot read");
    let failed = |error| explain_failure(pid, error);
    let root = process.root().map_err(failed)?;
    let search = DebugSearch {
        directories: known.debug_dirs().into(),
        open_in_target: Arc::new(move |path| root.open(path)),
        open_own: open_regular,
    };
    let survey_request = Request {
        depth: Depth::Census,
        mappings: traced.as_ref().map_or(&[], |traced| &traced.mappings),
        traced_bytes: traced.as_ref().map(|traced| traced.heap_bytes),
        frames: None,
    };
    let target = LiveTarget::new(&process, survey_request, search);
    let trace = traced.as_ref().map(|traced| KnownTrace(known, traced.id));
    let scan = Scan {
        target: &target,
        trace: trace.as_ref().map(|trace| trace as &dyn Trace),
        pulse: &Pulse::new(observer),
        allowance: Allowance::now(known.memory_share(), request.max_bytes),
        with_holders: request.with_holders,
    };
    let (mut outcome, inventory) = match (scan.run(), target.into_inventory()) {
        // The memory of a process that has gone reads as zeros.
        _ if process.is_dying() => return Err(failed(std::io::ErrorKind::NotFound.into())),
        (Ok(outcome), Some(inventory)) => (outcome, inventory),
        (Ok(_), None) => bail!("pid {pid} was not surveyed. This is a bug in memtrace"),
        (Err(ScanFailure::Unreadable(error)), _) => return Err(failed(error)),
        (Err(failure), _) => return Err(failure.into()),
    };

    let (subject, unit) = describe(&process, known);
    let mut survey = of_process(&inventory, unit.as_ref().map(|unit| &unit.cgroup), at_ms);
    let (listed, unlisted) = inventory.heaps_in(&survey.root);
    let has_pools = survey.root.part(Kind::PythonArenas).is_some();
    outcome.heap.allocators =
        listed.into_iter().chain(has_pools.then_some("CPython")).map(str::to_owned).collect();
    let mut notices = notices::of(&outcome, &survey.root, &unlisted, traced.is_some());
    notices.extend((!others.is_empty()).then(|| {
        let named: Vec<String> = others.iter().take(MAX_NAMED).map(Pid::to_string).collect();
        format!(
            "this is the largest of {} processes that match. For another, give --pid with one of {}",
            others.len() + 1,
            named.join(", ")
        )
    }));
    survey.notices.extend(notices);
    survey.heap = Some(outcome.heap);
    let subject = Subject { trace: traced.map(|traced| traced.id), started_ms: at_ms, ..subject };
    Ok(Series { subject, surveys: vec![survey] })
}

/// The largest process that matches, and the IDs of the others, largest first.
fn choose(filter: &Filter, known: &dyn Acquaintance) -> Result<(Process, Vec<Pid>)> {
    ensure!(filter != &Filter::default(), "a scan needs a process. Choose one with --pid");
    let named: Vec<Pid> = filter.pids.iter().map(|&pid| Pid(pid)).collect();
    named.iter().try_for_each(|&pid| Process::select(pid).map(drop))?;
    let (matcher, mut matching) = (filter.matcher()?, Vec::new());
    let pids = if named.is_empty() { all_processes()?.into_iter().collect() } else { named };
    // Each process takes a descriptor, so only one is open at a time.
    for process in pids.into_iter().filter(|&pid| pid != Pid::own()).flat_map(Process::open) {
        if matcher(&describe(&process, known).0.as_trace()) {
            matching.push((Reverse(anonymous_bytes(&process)), process.pid()));
        }
    }
    matching.sort_unstable();
    matching.dedup_by_key(|&mut (_, pid)| pid);
    let Some((&(_, largest), others)) = matching.split_first() else {
        bail!(
            "no running process matches. For the last scan of one that has ended, add --previous. Pods are \
             known only to a daemon that runs with --kubernetes"
        );
    };
    Ok((Process::select(largest)?, others.iter().map(|&(_, pid)| pid).collect()))
}
