//! Each trace's state, for a person: what it holds, what it costs, and where the growth has gone.

use std::cmp::Reverse;
use std::io::{self, Write};

use super::notes;
use crate::text::printable;
use crate::time::{self, start_of};
use crate::trace::{EndReason, Levels, Point, Summary, Trace};
use crate::units::{self, bytes, signed_bytes};

/// Differences smaller than this need no explaining.
const NOISE_BYTES: i64 = 4 << 20;
/// With more traces than this, each gets one line.
const MAX_DETAILED: usize = 20;
const MAX_DEATHS: usize = 10;

pub fn write(summaries: &[Summary], out: &mut dyn Write) -> io::Result<()> {
    for (index, summary @ Summary { trace, totals }) in summaries.iter().enumerate() {
        let state = match trace.end {
            Some(end) => format!("{} at {}", end.reason, time::describe(end.at_ms)),
            None => "live".to_owned(),
        };
        if summaries.len() > MAX_DETAILED {
            let (heap, resident) =
                (bytes(totals.levels.heap_bytes), bytes(totals.levels.resident_bytes));
            writeln!(
                out,
                "trace {}: {trace}, {state}; heap +{heap}, resident {resident}",
                trace.id
            )?;
            continue;
        }
        writeln!(out, "{}trace {}: {trace}, {state}", if index > 0 { "\n" } else { "" }, trace.id)?;
        let covered = time::describe_range(trace.started_ms, start_of(totals.end));
        let watched = format!("{covered} ({})", units::duration(totals.flows.watched_ms));
        for (label, text) in [("watched", watched)].into_iter().chain(details(summary)) {
            writeln!(out, "  {label:<10} {}", printable(&text))?;
        }
    }
    if summaries.len() > MAX_DETAILED {
        writeln!(out, "\nFor more on one, add --trace ID.")?;
    }
    write_deaths(summaries, out)
}

fn write_deaths(summaries: &[Summary], out: &mut dyn Write) -> io::Result<()> {
    let ended = summaries.iter().filter_map(|summary| Some((summary.trace.end?, summary)));
    let mut deaths: Vec<_> = ended
        .filter(|(end, _)| matches!(end.reason, EndReason::OomKilled | EndReason::Killed { .. }))
        .collect();
    deaths.sort_by_key(|(end, _)| Reverse((end.reason == EndReason::OomKilled, end.at_ms)));
    if !deaths.is_empty() {
        writeln!(out, "\nRecent deaths:")?;
    }
    for (end, Summary { trace, totals }) in deaths.iter().take(MAX_DEATHS) {
        let [held, traced] = [totals.levels.resident_bytes, totals.levels.heap_bytes].map(bytes);
        let (when, reason) = (time::describe(end.at_ms), end.reason);
        writeln!(
            out,
            "  {when}  {trace} {reason}, holding {held}, with {traced} of traced heap: memtrace flame --trace {}",
            trace.id
        )?;
    }
    if deaths.first().is_some_and(|(end, _)| end.reason == EndReason::OomKilled) {
        writeln!(
            out,
            "A limit also counts tmpfs files and kernel memory. To see what filled it: memtrace explain --previous"
        )?;
    }
    Ok(())
}

fn details(Summary { trace, totals }: &Summary) -> Vec<(&'static str, String)> {
    let (levels, flows) = (&totals.levels, &totals.flows);
    let mut rows = vec![("program", trace.executable.clone())];
    rows.extend(trace.container.clone().map(|id| ("container", id)));
    rows.extend(trace.pod.as_ref().map(|pod| {
        (
            "pod",
            format!(
                "container {} of workload {}, on node {}",
                pod.container, pod.workload, pod.node
            ),
        )
    }));
    rows.extend(trace.runtime.clone().map(|runtime| ("runtime", runtime)));
    if trace.allocators.is_empty() {
        rows.push(("heap", "unknown: no allocator is visible".to_owned()));
    } else {
        rows.push(("allocator", allocators(trace)));
        let accuracy = match flows.sample_interval {
            _ if flows.skipped_ms > 0 => {
                let watched = units::duration(flows.watched_ms.saturating_sub(flows.skipped_ms));
                format!("survivors of bursts that took {watched} in all")
            }
            0 if trace.blind => "incomplete".to_owned(),
            0 if !flows.losses.is_empty() => "exact but for losses".to_owned(),
            0 => "exact".to_owned(),
            interval => format!("estimated from samples up to {} apart", bytes(interval)),
        };
        // Go's heap and a dump count from the program's start, and so are no growth.
        let sign = if trace.has_allocator(Trace::GO) || trace.is_from_dumps() { "" } else { "+" };
        rows.push((
            "heap",
            format!(
                "{sign}{} in {} blocks, {accuracy}",
                bytes(levels.heap_bytes),
                levels.heap_objects
            ),
        ));
    }
    let notes = notes::losses(&flows.losses).into_iter().chain(trace.notices.clone());
    rows.extend(beside_the_heap(trace, totals).into_iter().filter(|_| !trace.is_from_dumps()));
    rows.extend(notes.map(|note| ("note", note)));
    rows
}

/// What only a trace of a live process knows.
fn beside_the_heap(
    trace: &Trace,
    Point { levels, flows, .. }: &Point,
) -> Vec<(&'static str, String)> {
    let accuracy = if flows.mapping_interval > 0 { ", estimated" } else { "" };
    let mut rows =
        vec![("mappings", format!("+{} of address space{accuracy}", bytes(levels.mapped_bytes)))];
    let growth = levels.resident_bytes.wrapping_sub(trace.resident_at_attach) as i64;
    rows.push(("resident", format!("{}, to {}", signed_bytes(growth), resident(levels))));
    rows.extend(explain_the_rest(growth, trace, levels).map(|text| ("the rest", text)));
    rows.push((
        "overhead",
        format!(
            "{} {}; {:.2} s of CPU for {} probe hits in all",
            units::percent(levels.overhead),
            if trace.is_live() { "now" } else { "at the end" },
            flows.overhead_ns as f64 / 1e9,
            flows.probe_hits
        ),
    ));
    rows
}

fn allocators(trace: &Trace) -> String {
    let probed: Vec<&str> =
        trace.allocators.iter().map(String::as_str).filter(|&it| it != Trace::GO).collect();
    let probed =
        (!probed.is_empty()).then(|| format!("{}, through {}", probed.join(" and "), trace.probes));
    let go = trace.has_allocator(Trace::GO).then(|| "Go, from its own profile".to_owned());
    Vec::from_iter(probed.into_iter().chain(go)).join("; ")
}

fn resident(levels: &Levels) -> String {
    let limit = levels.limit_bytes.map(|limit| format!(", limit {}", bytes(limit)));
    let shared = (levels.shared_bytes >= NOISE_BYTES as u64)
        .then(|| format!("{} shared, ", bytes(levels.shared_bytes)));
    format!(
        "{} ({} anonymous, {}{} swapped{})",
        bytes(levels.resident_bytes),
        bytes(levels.anonymous_bytes),
        shared.unwrap_or_default(),
        bytes(levels.swapped_bytes),
        limit.unwrap_or_default()
    )
}

/// The commonest false trail: resident memory and allocated memory are different things.
fn explain_the_rest(resident_growth: i64, trace: &Trace, levels: &Levels) -> Option<String> {
    let traced = levels.heap_bytes.saturating_add(levels.mapped_bytes) as i64;
    let rest = resident_growth.saturating_sub(traced);
    if rest.saturating_abs() < NOISE_BYTES.max(traced / 10) || trace.has_allocator(Trace::GO) {
        return None;
    }
    let anonymous_growth = levels.anonymous_bytes.wrapping_sub(trace.anonymous_at_attach) as i64;
    let is_shared = levels.shared_bytes.wrapping_sub(trace.shared_at_attach) as i64 > rest / 2;
    let cause = if rest < 0 {
        "allocated but not touched yet, swapped out, or in the place of older memory that was freed"
    } else if is_shared && trace.runtime.as_ref().is_some_and(|it| it.contains("HotSpot")) {
        "the runtime's own heap, which is shared memory under ZGC"
    } else if is_shared {
        "shared memory"
    } else if resident_growth.saturating_sub(anonymous_growth) > rest / 2 {
        "pages of files or of shared memory"
    } else if trace.runtime.is_some() {
        "the runtime's own heap, or memory that the allocator keeps after free"
    } else {
        "memory that the allocator keeps after free, or pages allocated before tracing and touched late"
    };
    let side = if rest < 0 { "less" } else { "more" };
    Some(format!(
        "{}, likely {cause}. The resident memory has grown by that much {side} than the heap and the mappings. See `memtrace explain`",
        signed_bytes(rest)
    ))
}
