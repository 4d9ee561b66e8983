//! The daemon's figures for Prometheus, by workload. They are kept as ticks pass, so a scrape reads no store.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use memtrace_profile::record::{SurveyUpdate, Update};
use memtrace_profile::text::printable;
use memtrace_profile::time::Tick;
use memtrace_profile::trace::{EndReason, Flows, Levels, Loss, Trace, TraceId};

use super::exposition::{self, Family, Kind, Labels};
use super::part_metrics::PartMetrics;

/// Workloads beyond this many are summed as the workload `(other)`.
const MAX_WORKLOADS: usize = 200;
/// A workload with no trace keeps its series for this long, so that its death is seen.
const LINGER: Duration = Duration::from_secs(3600);
const GROWTH_SECONDS: u32 = 300;
const STALL: Duration = Duration::from_secs(120);

/// The namespace, the workload and the container; outside Kubernetes, only the process's name.
pub(super) type Workload = [String; 3];

/// Something that the daemon failed to do, as counted by `memtrace_failures_total`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Failure {
    /// One attempt to push a profile failed, and the profile will be sent again.
    PushAttempt,
    /// A profile will never be pushed.
    PushDropped,
    /// A tick could not be stored, and waits in memory.
    Store,
}

impl Failure {
    const ALL: [Self; 3] = [Self::PushAttempt, Self::PushDropped, Self::Store];

    fn name(self) -> &'static str {
        match self {
            Self::PushAttempt => "push_attempt",
            Self::PushDropped => "push_dropped",
            Self::Store => "store",
        }
    }
}

struct Live {
    workload: Workload,
    levels: Levels,
    /// The bytes of heap and mappings that the process held, at every tenth tick and at the latest one.
    held: VecDeque<(Tick, u64)>,
}

#[derive(Default)]
struct State {
    live: HashMap<TraceId, Live>,
    /// For each workload, when it last had a trace and how many of its processes were OOM-killed.
    workloads: BTreeMap<Workload, (Option<Instant>, u64)>,
    parts: PartMetrics,
    flows: Flows,
    failures: BTreeMap<Failure, u64>,
    last_tick: Option<Instant>,
}

#[derive(Default)]
pub(crate) struct Metrics(Mutex<State>);

fn workload(trace: &Trace) -> Workload {
    match &trace.pod {
        Some(pod) => [pod.namespace.clone(), pod.workload.clone(), pod.container.clone()],
        None => [String::new(), trace.name.clone(), String::new()],
    }
}

impl Live {
    fn growth(&self) -> f64 {
        match (self.held.front(), self.held.back()) {
            (Some(first), Some(last)) if last.0 > first.0 => {
                (last.1 as f64 - first.1 as f64) / f64::from(last.0.since(first.0))
            }
            _ => 0.0,
        }
    }
}

impl Metrics {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn count_failure(&self, kind: Failure) {
        *self.lock().failures.entry(kind).or_default() += 1;
    }

    pub(super) fn is_ticking(&self) -> bool {
        self.lock().last_tick.is_none_or(|tick| tick.elapsed() < STALL)
    }

    pub(crate) fn observe(&self, updates: &[Update]) {
        let (state, now) = (&mut *self.lock(), Some(Instant::now()));
        state.last_tick = now;
        state.workloads.retain(|_, (seen, _)| seen.is_some_and(|seen| seen.elapsed() < LINGER));
        for (trace, point) in
            updates.iter().filter_map(|update| Some((&update.trace, update.point.as_ref()?)))
        {
            state.flows.add(&point.flows);
            let (workload, kills) = state.note(trace);
            *kills += u64::from(trace.end.is_some_and(|end| end.reason == EndReason::OomKilled));
            let mut held = state.live.remove(&trace.id).map(|live| live.held).unwrap_or_default();
            if held.len() > 1 {
                held.pop_back_if(|(tick, _)| *tick == point.end || !tick.is_multiple_of(10));
            }
            held.push_back((
                point.end,
                point.levels.heap_bytes.saturating_add(point.levels.mapped_bytes),
            ));
            held.pop_front_if(|(tick, _)| *tick + GROWTH_SECONDS < point.end);
            if trace.is_live() {
                state.live.insert(trace.id, Live { workload, levels: point.levels.clone(), held });
            } else {
                state.parts.forget(trace.id);
            }
        }
    }

    /// Call this before [`Self::observe`] with the same tick, which may end a surveyed trace.
    pub(crate) fn observe_surveys(&self, updates: &[SurveyUpdate]) {
        let state = &mut *self.lock();
        // A process without a trace is surveyed only once, when a client has its heap scanned.
        for update in
            updates.iter().filter(|it| it.subject.is_cgroup() || it.subject.trace.is_some())
        {
            let (workload, _) = state.note(&update.subject.as_trace());
            state.parts.observe(update, workload);
        }
    }

    /// All the metrics, in Prometheus's text format.
    pub(super) fn render(&self) -> String {
        let state = self.lock();
        exposition::text(
            state.gauges().into_iter().chain(state.parts.families()).chain(state.counters()),
        )
    }
}

impl State {
    /// Notes that a workload is alive. Returns the one that it counts as, and that one's OOM kills.
    fn note(&mut self, trace: &Trace) -> (Workload, &mut u64) {
        let mut workload = workload(trace);
        if self.workloads.len() >= MAX_WORKLOADS && !self.workloads.contains_key(&workload) {
            workload = ["", "(other)", ""].map(str::to_owned);
        }
        let (seen, kills) = self.workloads.entry(workload.clone()).or_default();
        *seen = Some(Instant::now());
        (workload, kills)
    }

    fn gauges(&self) -> [Family; GAUGES.len()] {
        GAUGES.map(|(name, help, combine, value)| {
            let values = self.live.values().filter_map(|it| Some((&it.workload, value(it)?)));
            by_workload(name, help, combine, values)
        })
    }

    fn counters(&self) -> [Family; 6] {
        let counter = |name, help, series| Family { kind: Kind::Counter, name, help, series };
        let of_kind = |kind: &str, count: u64| (vec![("kind", kind.to_owned())], count as f64);
        let alone = |value: f64| vec![(Labels::new(), value)];
        let flows = &self.flows;
        let kills =
            self.workloads.iter().map(|(workload, &(_, kills))| (labels(workload), kills as f64));
        let losses = Loss::ALL.map(|loss| of_kind(loss.name(), flows.losses.get(loss)));
        let failures = Failure::ALL.map(|failure| {
            of_kind(failure.name(), self.failures.get(&failure).copied().unwrap_or(0))
        });
        [
            counter("oom_kills", "Traced processes that the OOM killer ended.", kills.collect()),
            counter("lost", "What could not be recorded.", losses.into()),
            counter(
                "failures",
                "Pushes that failed or were given up, and ticks that could not be stored.",
                failures.into(),
            ),
            counter(
                "probe_hits",
                "Traps taken by all traced processes.",
                alone(flows.probe_hits as f64),
            ),
            counter(
                "overhead_seconds",
                "CPU time that tracing added to them.",
                alone(flows.overhead_ns as f64 / 1e9),
            ),
            counter(
                "skipped_seconds",
                "Their time between bursts, unrecorded.",
                alone(flows.skipped_ms as f64 / 1e3),
            ),
        ]
    }
}

/// A name, its help, how the processes of a workload combine, and one process's value.
type Gauge = (&'static str, &'static str, fn(f64, f64) -> f64, fn(&Live) -> Option<f64>);
pub(super) const SUM: fn(f64, f64) -> f64 = |a, b| a + b;
const GAUGES: [Gauge; 7] = [
    ("traced_processes", "Processes being traced.", SUM, |_| Some(1.0)),
    ("heap_bytes", "Heap memory allocated while tracing, and not freed.", SUM, |live| {
        Some(live.levels.heap_bytes as f64)
    }),
    ("mapped_bytes", "Memory mapped while tracing, and not unmapped.", SUM, |live| {
        Some(live.levels.mapped_bytes as f64)
    }),
    ("resident_bytes", "Resident memory.", SUM, |live| Some(live.levels.resident_bytes as f64)),
    (
        "growth_bytes_per_second",
        "Growth of the heap and mappings over five minutes.",
        SUM,
        |live| Some(live.growth()),
    ),
    (
        "limit_ratio",
        "The largest share of its memory limit that a process takes.",
        f64::max,
        |live| Some(live.levels.resident_bytes as f64 / live.levels.limit_bytes?.max(1) as f64),
    ),
    (
        "overhead_ratio",
        "The largest share of CPU time that tracing adds to a process.",
        f64::max,
        |live| Some(live.levels.overhead),
    ),
];

/// A gauge with one series for each workload, in which that workload's `values` are combined.
pub(super) fn by_workload<'a>(
    name: &'static str,
    help: &'static str,
    combine: fn(f64, f64) -> f64,
    values: impl Iterator<Item = (&'a Workload, f64)>,
) -> Family {
    let mut combined: BTreeMap<&Workload, f64> = BTreeMap::new();
    for (workload, value) in values {
        combined.entry(workload).and_modify(|it| *it = combine(*it, value)).or_insert(value);
    }
    let series = combined.into_iter().map(|(workload, value)| (labels(workload), value));
    Family { kind: Kind::Gauge, name, help, series: series.collect() }
}

pub(super) fn labels(workload: &Workload) -> Labels {
    let values = workload.iter().map(|text| printable(text).into_owned());
    ["namespace", "workload", "container"].into_iter().zip(values).collect()
}

#[cfg(test)]
mod tests {
    use memtrace_profile::trace::Point;

    use super::*;

    #[test]
    fn a_scrape_has_the_released_names_types_and_escapes() {
        let metrics = Metrics::default();
        let losses = [(Loss::MappingCalls, 3)].into_iter().collect();
        let flows = Flows { overhead_ns: 1_500_000_000, losses, ..Flows::default() };
        metrics.observe(&[Update {
            trace: Trace { name: r#"a"b\c"#.to_owned(), ..Trace::default() },
            point: Some(Point { flows, ..Point::default() }),
            ..Update::default()
        }]);
        metrics.count_failure(Failure::PushDropped);
        let text = metrics.render();
        for line in [
            "# TYPE memtrace_traced_processes gauge",
            r#"memtrace_traced_processes{namespace="",workload="a\"b\\c",container=""} 1"#,
            "# HELP memtrace_lost_total What could not be recorded.",
            "# TYPE memtrace_lost_total counter",
            r#"memtrace_lost_total{kind="frees"} 0"#,
            r#"memtrace_lost_total{kind="mapping_calls"} 3"#,
            r#"memtrace_failures_total{kind="push_dropped"} 1"#,
            "memtrace_overhead_seconds_total 1.5",
        ] {
            assert!(text.lines().any(|written| written == line), "{line} is not in\n{text}");
        }
    }

    #[test]
    fn any_number_of_names_makes_a_bounded_number_of_series_with_their_growth() {
        let metrics = Metrics::default();
        for end in 1000..1400 {
            let levels = Levels { heap_bytes: 7 * u64::from(end), ..Levels::default() };
            let point =
                Some(Point { start: Tick(end - 1), end: Tick(end), levels, ..Point::default() });
            let update = |id| Update {
                trace: Trace { id: TraceId(id), name: format!("\"{id}\n"), ..Trace::default() },
                point: point.clone(),
                ..Update::default()
            };
            metrics.observe(&(0..300).map(update).collect::<Vec<_>>());
        }
        let text = metrics.render();
        assert_eq!(text.matches("memtrace_heap_bytes{").count(), MAX_WORKLOADS + 1);
        assert!(
            text.contains(
                r#"growth_bytes_per_second{namespace="",workload="(other)",container=""} 700"#
            ),
            "{text}"
        );
    }
}
