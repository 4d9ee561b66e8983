//! From a query to the traces that it covers, and the window of each.

use std::collections::HashMap;

use super::choose::{by_default, not_covered, was_alive};
use super::question::{At, Query};
use crate::profile::{Metric, Window};
use crate::store::{Snapshot, StoredTrace};
use crate::time::{self, Tick, UnixMs, start_of, tick_of};
use crate::trace::TraceId;
use crate::{Error, Result};

#[derive(Clone)]
pub(super) struct Plan {
    /// Each window is snapped to its own trace's periods.
    pub(super) parts: Vec<(StoredTrace, Window)>,
    /// The smallest window that holds them all.
    pub(super) window: Window,
    pub(super) notices: Vec<String>,
}

impl Plan {
    pub(super) fn new(store: &Snapshot<'_>, query: &Query, now: UnixMs) -> Result<Self> {
        let mut all = store.traces(query.filter.trace)?;
        if all.is_empty() {
            all = store.traces(None)?;
        }
        let matcher = query.filter.matcher()?;
        let matching: Vec<_> = all.iter().filter(|stored| matcher(&stored.trace)).collect();
        let uncovered = |problem: String| not_covered(&problem, matching.iter().copied());

        let mut covered = by_default(&matching, query, store.is_recording()?);
        let ends = covered.iter().map(|stored| stored.trace.end.map_or(now, |end| end.at_ms));
        let Some(end) = ends.max() else {
            let problem =
                if matching.is_empty() { "no trace matches" } else { "no such trace has ended" };
            return Err(not_covered(problem, all.iter()));
        };
        let moment = match query.at {
            None => None,
            Some(At::Time(time)) => Some(time.counted_from(end)),
            Some(At::Peak) => Some(start_of(peak(store, &covered, query.metric)?)),
        };
        if let Some(moment) = moment {
            if query.at != Some(At::Peak) && !query.previous {
                covered.clone_from(&matching);
            }
            covered.retain(|stored| was_alive(stored, moment));
            if covered.is_empty() {
                return Err(uncovered(format!(
                    "nothing was being traced at {}",
                    time::describe(moment)
                )));
            }
        }

        let asked = window(query, &covered, moment, end)?;
        let overlaps = |stored: &StoredTrace| {
            stored.totals.start < asked.until
                && (asked.since < stored.totals.end || stored.trace.is_live())
        };
        covered.retain(|stored| overlaps(stored));
        if covered.is_empty() || asked.since >= asked.at {
            let (since, until) = (start_of(asked.since), start_of(asked.until.max(asked.since)));
            let window = match query.since {
                Some(_) if since < until => time::describe_range(since, until),
                Some(_) => format!("the time since {}", time::describe(since)),
                None => format!("the time before {}", time::describe(start_of(asked.until))),
            };
            return Err(uncovered(format!("no selected trace covers {window}")));
        }

        let mut notices: Vec<String> = matching
            .iter()
            .filter(|earlier| {
                query.since.is_some() && overlaps(earlier) && precedes(earlier, &covered)
            })
            .map(|StoredTrace { trace, .. }| {
                format!(
                    "the window reaches into an earlier trace of {trace}: see it with --trace {}",
                    trace.id
                )
            })
            .collect();
        if query.at == Some(At::Peak)
            && covered.iter().any(|stored| stored.grid().width(stored.totals.start) > 1)
        {
            notices.push(
                "older history is kept in longer periods, and a short peak inside one is not seen"
                    .to_owned(),
            );
        }
        let parts: Vec<_> =
            covered.into_iter().map(|stored| (stored.clone(), snap(asked, stored))).collect();
        let window = parts.iter().fold(asked, |all, (stored, part)| Window {
            // A period may begin before its trace did.
            since: all.since.min(part.since.max(stored.totals.start)),
            until: all.until.max(part.until),
            at: all.at.max(part.at),
        });
        Ok(Self { parts, window, notices })
    }
}

/// The window as it was asked for, widened to whole ticks.
fn window(
    query: &Query,
    covered: &[&StoredTrace],
    moment: Option<UnixMs>,
    end: UnixMs,
) -> Result<Window> {
    let tick_after = |moment: UnixMs| tick_of(moment.saturating_add(999));
    let last = covered.iter().map(|stored| stored.totals.end).fold(tick_after(end), Tick::max);
    let first = covered.iter().map(|stored| stored.totals.start).fold(last, Tick::min);
    let base = moment.unwrap_or(end);
    let [since, until] =
        [query.since, query.until].map(|time| time.map(|time| time.counted_from(base)));
    if let (Some(since), Some(until)) = (since, until)
        && since >= until
    {
        return Err(Error::Invalid(format!(
            "--since ({}) must come before --until ({})",
            time::describe(since),
            time::describe(until)
        )));
    }
    let at = moment.map_or(last, tick_after).min(last);
    Ok(Window {
        since: since.map_or(first, tick_of),
        until: until.map_or(at, tick_after).min(at),
        at,
    })
}

fn snap(window: Window, stored: &StoredTrace) -> Window {
    let grid = stored.grid();
    // A tracer that is late in ending a tick files a trace's first blocks before the trace's own start.
    let since = match window.since <= tick_of(stored.trace.started_ms) {
        true => window.since.min(stored.totals.start),
        false => window.since,
    };
    Window {
        since: grid.floor(since),
        until: grid.ceiling(window.until),
        at: grid.ceiling(window.at),
    }
}

/// Whether `earlier` is left out, and is an earlier life of a process that is covered.
fn precedes(earlier: &StoredTrace, covered: &[&StoredTrace]) -> bool {
    let earlier = &earlier.trace;
    let mut covered = covered.iter().map(|stored| &stored.trace);
    covered.clone().all(|trace| trace.id != earlier.id)
        && covered.any(|trace| {
            earlier.end.is_some_and(|end| end.at_ms <= trace.started_ms + 1000)
                && earlier.id < trace.id
                && (earlier.pid == trace.pid || earlier.name == trace.name)
        })
}

/// The end of the period in which the traces then alive held the most; the latest, on a tie.
fn peak(store: &Snapshot<'_>, traces: &[&StoredTrace], metric: Metric) -> Result<Tick> {
    let (mut steps, mut charge) = (Vec::new(), store.charge(0)?);
    for stored in traces {
        for point in store.points(stored, Tick::MIN..Tick::MAX)? {
            charge.add(size_of::<(Tick, TraceId, Option<u64>)>())?;
            let level = match metric {
                Metric::InuseObjects | Metric::AllocObjects => point.levels.heap_objects,
                Metric::MappedSpace => point.levels.mapped_bytes,
                Metric::InuseSpace | Metric::AllocSpace | Metric::Cpu => point.levels.heap_bytes,
            };
            steps.push((point.end, stored.trace.id, Some(level)));
        }
        if !stored.trace.is_live() {
            steps.push((stored.totals.end + 1, stored.trace.id, None));
        }
    }
    steps.sort_unstable();
    let (mut levels, mut total, mut peak) = (HashMap::new(), 0_u128, (0, Tick::MIN));
    for moment in steps.chunk_by(|a, b| a.0 == b.0) {
        for &(_, trace, level) in moment {
            let level = u128::from(level.unwrap_or(0));
            total = total + level - levels.insert(trace, level).unwrap_or(0);
        }
        if moment.iter().any(|step| step.2.is_some()) {
            peak = peak.max((total, moment[0].0));
        }
    }
    Ok(peak.1)
}
