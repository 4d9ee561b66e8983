//! Which traces a query covers.

use std::collections::HashMap;

use super::question::Query;
use crate::Error;
use crate::store::StoredTrace;
use crate::time::{self, UnixMs, start_of};
use crate::trace::{EndReason, TraceId};

/// The traces that a query covers when it names no moment.
pub(super) fn by_default<'a>(
    matching: &[&'a StoredTrace],
    query: &Query,
    is_recording: bool,
) -> Vec<&'a StoredTrace> {
    let live: Vec<_> = matching.iter().copied().filter(|stored| stored.trace.is_live()).collect();
    if query.previous || !is_recording && live.is_empty() {
        last_to_end(matching, query.previous)
    } else if is_recording {
        matching.to_vec()
    } else {
        live
    }
}

/// The last to end of each container and process name, with any that ran beside it to its last second,
/// as a server's workers do.
///
/// With `prefers_deaths`, a process that was merely detached counts only if none has died. So it does not hide its
/// predecessor's end, and what was traced yesterday does not mix with the process that was killed today.
fn last_to_end<'a>(traces: &[&'a StoredTrace], prefers_deaths: bool) -> Vec<&'a StoredTrace> {
    let has_died =
        |it: &&StoredTrace| it.trace.end.is_some_and(|end| end.reason != EndReason::Detached);
    let takes_only_deaths = prefers_deaths && traces.iter().any(has_died);
    let candidates = || traces.iter().filter(|it| !takes_only_deaths || has_died(it));
    let ended = || candidates().filter_map(|&stored| Some((stored, stored.trace.end?.at_ms)));
    let mut last: HashMap<_, (UnixMs, TraceId, UnixMs)> = HashMap::new();
    for (stored, end) in ended() {
        let latest = last.entry(stored.lineage()).or_default();
        *latest = (end, stored.trace.id, stored.trace.started_ms).max(*latest);
    }
    let is_last = |&(stored, end): &(&'a StoredTrace, UnixMs)| {
        let (last_end, id, started) = last[&stored.lineage()];
        id == stored.trace.id || end.abs_diff(last_end) <= 1000 && end > started
    };
    ended().filter(is_last).map(|(stored, _)| stored).collect()
}

/// History knows whole ticks, so a trace is alive throughout its first and its last.
pub(super) fn was_alive(stored: &StoredTrace, moment: UnixMs) -> bool {
    start_of(stored.totals.start) < moment
        && (stored.trace.is_live() || moment <= start_of(stored.totals.end))
}

/// An error that says what was asked for, and what there is.
pub(super) fn not_covered<'a>(
    problem: &str,
    traces: impl DoubleEndedIterator<Item = &'a StoredTrace> + ExactSizeIterator,
) -> Error {
    const SHOWN: usize = 8;
    if traces.len() == 0 {
        return Error::NotCovered(
            "nothing has been traced yet. The output of memtraced or `memtrace record` may say why"
                .to_owned(),
        );
    }
    let more = traces.len().saturating_sub(SHOWN);
    let mut message = format!(
        "{problem}. Choose one of these traces with --trace, or a time that one covers with --at:"
    );
    for StoredTrace { trace, totals, .. } in traces.rev().take(SHOWN) {
        let covered = time::describe_range(start_of(totals.start), start_of(totals.end));
        message += &format!("\n  trace {}: {trace}, {covered}", trace.id);
    }
    if more > 0 {
        message += &format!("\n  and {more} more, which `memtrace status` lists");
    }
    Error::NotCovered(message)
}
