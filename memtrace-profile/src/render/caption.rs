//! What every report says about itself: what it covers, and how far it can be trusted.

use std::collections::BTreeMap;

use crate::profile::{Frame, Metric, Profile};
use crate::record::{CodeKind, Cut};
use crate::text::printable;
use crate::time::{self, start_of};
use crate::trace::{Loss, Losses, Trace};
use crate::units;

/// With more traces than this, their notices are counted and not listed.
const MAX_LISTED: usize = 3;

/// One line: the processes, the window, the total, and whether that is exact.
pub fn headline(profile: &Profile) -> String {
    let window = profile.window;
    let (since, until) = (start_of(window.since), start_of(window.until));
    let mut parts = vec![processes(&profile.traces), time::describe_range(since, until)];
    if profile.metric.is_outstanding() && window.at != window.until {
        parts.push(format!("as of {}", time::describe(start_of(window.at))));
    }
    // Both ends of the window were rounded outward to whole seconds.
    if profile.in_bursts || profile.watched_ms + 2000 < until.saturating_sub(since) {
        let watched = units::duration(profile.watched_ms);
        parts.push(format!("{watched} of {} watched", units::duration(until - since)));
    }
    let total = profile.metric.unit().format(profile.total());
    let figure = match profile.margin() {
        Some(margin) => format!("{total} ± {}, estimated", units::bytes(margin)),
        None if profile.in_bursts && profile.metric.is_outstanding() => {
            format!("{total}, survivors of bursts")
        }
        None if profile.in_bursts => format!("{total}, in bursts"),
        None if !profile.is_exact() => format!("{total}, estimated"),
        None if profile.is_blind() => total,
        None if profile.losses.is_empty() => format!("{total}, exact"),
        None => format!("{total}, exact but for losses"),
    };
    parts.push(if profile.is_blind() { format!("{figure}, incomplete") } else { figure });
    parts.join(" · ")
}

pub(super) fn processes(traces: &[Trace]) -> String {
    match traces {
        [trace] => trace.to_string(),
        [first, rest @ ..] => format!("{first} and {} more", rest.len()),
        [] => "no process".to_owned(),
    }
}

/// All else that a reader should know, a sentence each.
pub fn notices(profile: &Profile) -> Vec<String> {
    let mut notices: Vec<String> =
        losses(&profile.losses).into_iter().chain(cuts(profile)).collect();
    if profile.metric == Metric::Cpu && profile.samples.is_empty() {
        notices.push("there are no CPU samples: it was idle, or traced with --cpu-hz 0".to_owned());
    }
    if profile.in_bursts && profile.metric.is_outstanding() {
        notices.push("these are survivors of bursts: blocks that outlived the burst that saw them. Frees between bursts were not watched, so this shows what is long-lived, and proves no leak".to_owned());
    }
    if profile.sample_interval != 0 {
        let interval = units::bytes(profile.sample_interval);
        let what = if profile.metric == Metric::MappedSpace { "mappings" } else { "allocations" };
        notices.push(format!("{what} were sampled, at most {interval} apart on average"));
    }
    let mut list = |sentences: Vec<String>| {
        let more = sentences.len().saturating_sub(MAX_LISTED);
        notices.extend(sentences.into_iter().take(MAX_LISTED));
        notices.extend((more > 0).then(|| format!("and {more} more like that")));
    };
    let traces = || profile.traces.iter();
    // Only the first few are listed, so those of a blind trace come first.
    let (blind, others): (Vec<_>, Vec<_>) = traces().partition(|trace| trace.blind);
    let own = (blind.into_iter().chain(others))
        .flat_map(|trace| trace.notices.iter().map(move |notice| format!("{trace}: {notice}")));
    list(own.collect());
    list(traces().filter_map(|trace| ending(trace, profile)).collect());
    list(profile.notices.clone());
    let unseen: u64 = traces().map(|trace| trace.resident_at_attach).sum();
    if unseen > 0 && profile.metric != Metric::Cpu {
        let unseen = units::bytes(unseen);
        let exception = if traces().any(|it| it.has_allocator(Trace::GO)) {
            ", outside of Go's own profile"
        } else {
            ""
        };
        notices.push(format!(
            "only what was allocated while tracing is shown{exception}; {unseen} was resident before"
        ));
    }
    notices.iter().map(|notice| printable(notice).into_owned()).collect()
}

fn ending(trace: &Trace, profile: &Profile) -> Option<String> {
    let end = trace.end.filter(|end| end.at_ms <= start_of(profile.window.at))?;
    Some(format!(
        "{trace} {} at {}, and is shown as it stood then",
        end.reason,
        time::describe(end.at_ms)
    ))
}

pub(super) fn losses(losses: &Losses) -> Option<String> {
    let counts = losses.iter().map(|(name, count)| format!("{count} {}", name.replace('_', " ")));
    let remedy =
        if losses.get(Loss::Allocations) > 0 { ". Raise --max-blocks, or sample" } else { "" };
    (!losses.is_empty()).then(|| format!("lost: {}{remedy}", counts.collect::<Vec<_>>().join(", ")))
}

fn cuts(profile: &Profile) -> impl Iterator<Item = String> {
    let mut by_cause = BTreeMap::new();
    for sample in &profile.samples {
        if let Some(cut) = sample.cut {
            let has_own_limit = |frame: &Frame| frame.kind == CodeKind::Python || frame.is_go();
            let is_runtimes = cut == Cut::TooDeep && profile.frames_of(sample).any(has_own_limit);
            let cause =
                if is_runtimes { "deeper than is kept of Python or Go" } else { cut.explain() };
            *by_cause.entry((cut, cause)).or_insert(0.0) += sample.value as f64;
        }
    }
    let total = profile.total() as f64;
    by_cause.into_iter().map(move |((_, cause), value)| {
        format!("{} has a truncated stack: {cause}", units::percent(value / total))
    })
}
