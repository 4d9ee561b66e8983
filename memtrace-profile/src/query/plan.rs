//! From a query to the traces that it covers, and the window of each.

use super::choose::{by_default, not_covered, was_alive};
use super::peak::{Peak, Spike};
use super::question::{At, Query};
use crate::profile::Window;
use crate::store::{Snapshot, StoredTrace};
use crate::time::{self, Tick, UnixMs, start_of, tick_of};
use crate::trace::EndReason;
use crate::{Error, Result};

#[derive(Clone)]
pub(super) struct Plan {
    /// Each window is snapped to its own trace's periods.
    pub(super) parts: Vec<(StoredTrace, Window)>,
    /// The smallest window that holds them all.
    pub(super) window: Window,
    pub(super) notices: Vec<String>,
    /// What the traces held at their peak beyond what the window shows.
    pub(super) spike: Option<Spike>,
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
            let problem = if matching.is_empty() {
                "no trace matches"
            } else {
                "--previous needs a trace that has ended, and no matching trace has"
            };
            return Err(not_covered(problem, all.iter()));
        };
        let (moment, spike) = match query.at {
            None => (None, None),
            Some(At::Time(time)) => (Some(time.counted_from(end)), None),
            Some(At::Peak) => {
                let Peak { at, spike } = Peak::find(store, &covered, query.metric)?;
                (Some(start_of(at)), spike)
            }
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
        let lacks_peaks = |StoredTrace { totals, .. }: &&StoredTrace| {
            totals.flows.peak_heap_bytes == 0 && totals.flows.allocated_bytes > 0
        };
        if query.at == Some(At::Peak) && covered.iter().any(lacks_peaks) {
            notices.push("an older version recorded this, and did not see short peaks".to_owned());
        }
        notices.extend(others_beside_a_kill(&covered).filter(|_| query.previous));
        notices.extend(spike.as_ref().map(Spike::notice));
        let parts: Vec<_> =
            covered.into_iter().map(|stored| (stored.clone(), snap(asked, stored))).collect();
        let window = parts.iter().fold(asked, |all, (stored, part)| Window {
            // A period may begin before its trace did.
            since: all.since.min(part.since.max(stored.totals.start)),
            until: all.until.max(part.until),
            at: all.at.max(part.at),
        });
        Ok(Self { parts, window, notices, spike })
    }
}

/// Whoever asks for the previous life most often wants the one that was OOM-killed, and not those of other programs.
fn others_beside_a_kill(covered: &[&StoredTrace]) -> Option<String> {
    let kill = |it: &StoredTrace| it.trace.end.filter(|end| end.reason == EndReason::OomKilled);
    let (_, victim) =
        covered.iter().filter_map(|it| Some((kill(it)?.at_ms, it))).max_by_key(|it| it.0)?;
    covered.iter().any(|it| it.lineage() != victim.lineage()).then(|| {
        let trace = &victim.trace;
        format!("this covers the last run of several programs. To see only {trace}, which was OOM-killed, use --trace {}", trace.id)
    })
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
    Window {
        since: grid.floor(window.since),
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
