//! The daemon's figures for Prometheus, by workload. They are kept as ticks pass, so a scrape reads no store.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::fmt::Write;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use memtrace_profile::record::Update;
use memtrace_profile::text::printable;
use memtrace_profile::time::Tick;
use memtrace_profile::trace::{EndReason, Flows, Levels, Loss, Trace, TraceId};

/// Any more are summed as the workload `(other)`.
const MAX_WORKLOADS: usize = 200;
/// A workload with no trace keeps its series for this long, so that its death is seen.
const LINGER: Duration = Duration::from_secs(3600);
const GROWTH_SECONDS: u32 = 300;
const STALL: Duration = Duration::from_secs(120);

/// The namespace, the workload and the container; outside Kubernetes, only the process's name.
type Workload = [String; 3];

struct Live {
    workload: Workload,
    levels: Levels,
    /// What it held, every ten ticks and now.
    held: VecDeque<(Tick, u64)>,
}

#[derive(Default)]
struct State {
    live: HashMap<TraceId, Live>,
    /// When each last had a trace, and its OOM kills.
    workloads: BTreeMap<Workload, (Option<Instant>, u64)>,
    flows: Flows,
    failures: BTreeMap<&'static str, u64>,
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
    pub(crate) const FAILURES: [&str; 3] = ["push_attempt", "push_dropped", "store"];

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn count_failure(&self, kind: &'static str) {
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
            let mut workload = workload(trace);
            if state.workloads.len() >= MAX_WORKLOADS && !state.workloads.contains_key(&workload) {
                workload = ["", "(other)", ""].map(str::to_owned);
            }
            let (seen, kills) = state.workloads.entry(workload.clone()).or_default();
            *seen = now;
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
            }
        }
    }

    /// In Prometheus's text format.
    pub(super) fn render(&self) -> String {
        let (state, mut text) = (self.lock(), String::new());
        let mut family =
            |name: &str, help: &str, series: &mut dyn Iterator<Item = (String, f64)>| {
                let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
                // A string takes any write.
                let _ =
                    writeln!(text, "# HELP memtrace_{name} {help}\n# TYPE memtrace_{name} {kind}");
                series.for_each(|(labels, value)| {
                    _ = writeln!(text, "memtrace_{name}{labels} {value}")
                });
            };
        for (name, help, combine, value) in GAUGES {
            let mut values: BTreeMap<&Workload, f64> = BTreeMap::new();
            for (live, value) in state.live.values().filter_map(|live| Some((live, value(live)?))) {
                values
                    .entry(&live.workload)
                    .and_modify(|so_far| *so_far = combine(*so_far, value))
                    .or_insert(value);
            }
            family(
                name,
                help,
                &mut values.into_iter().map(|(workload, value)| (labels(workload), value)),
            );
        }
        let mut kills =
            state.workloads.iter().map(|(workload, &(_, kills))| (labels(workload), kills as f64));
        family("oom_kills_total", "Traced processes that the OOM killer ended.", &mut kills);
        let by_kind = |kind: &str, count: Option<&u64>| {
            (format!(r#"{{kind="{kind}"}}"#), count.map_or(0.0, |&count| count as f64))
        };
        let mut losses = Loss::ALL
            .into_iter()
            .map(|loss| by_kind(loss.name(), Some(&state.flows.losses.get(loss))));
        family("lost_total", "What could not be recorded.", &mut losses);
        let mut failures =
            Self::FAILURES.into_iter().map(|kind| by_kind(kind, state.failures.get(kind)));
        family(
            "failures_total",
            "Pushes that failed or were given up, and ticks that could not be stored.",
            &mut failures,
        );
        for (name, help, value) in [
            (
                "probe_hits_total",
                "Traps taken by all traced processes.",
                state.flows.probe_hits as f64,
            ),
            (
                "overhead_seconds_total",
                "CPU time that tracing added to them.",
                state.flows.overhead_ns as f64 / 1e9,
            ),
            (
                "skipped_seconds_total",
                "Their time between bursts, unrecorded.",
                state.flows.skipped_ms as f64 / 1e3,
            ),
        ] {
            family(name, help, &mut std::iter::once((String::new(), value)));
        }
        text
    }
}

/// A name, its help, how the processes of a workload combine, and one process's value.
type Gauge = (&'static str, &'static str, fn(f64, f64) -> f64, fn(&Live) -> Option<f64>);
const SUM: fn(f64, f64) -> f64 = |a, b| a + b;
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

fn labels(workload: &Workload) -> String {
    let [namespace, name, container] =
        workload.each_ref().map(|text| printable(text).replace('\\', r"\\").replace('"', r#"\""#));
    format!(r#"{{namespace="{namespace}",workload="{name}",container="{container}"}}"#)
}

#[cfg(test)]
mod tests {
    use memtrace_profile::trace::Point;

    use super::*;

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
