//! The line with which every report says what it covers, and how far it can be trusted.

use crate::profile::Profile;
use crate::time::{self, start_of};
use crate::trace::Trace;
use crate::units;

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
