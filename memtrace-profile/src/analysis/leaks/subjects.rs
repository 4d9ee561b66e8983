//! Has each process and each cgroup judged by its surveys, or by its trace's points where it has too few.

use std::collections::BTreeMap;

use super::parts::Judged;
use super::stacks::Points;
use super::suspect::Suspect;
use super::{MIN_HISTORY_MS, workers};
use crate::profile::Profile;
use crate::query::Selection;
use crate::survey::{Series, Subject, Survey};
use crate::time::{UnixMs, start_of};
use crate::trace::{Point, Summary};

/// With fewer surveys than this in a window, a process is judged by its trace's own points.
const MIN_SURVEYS: usize = 6;
/// So it is if its last survey is older than this, and than a quarter of the window.
const MAX_SURVEY_AGE_MS: u64 = 10_000;
/// A process stands still if it has changed by less than this, over at least this many points.
const STILL_BYTES: u64 = 128 << 10;
const STILL_POINTS: usize = 4;

/// Whether a series has enough surveys for a verdict, and has them up to the end of the window.
fn is_enough(series: &Series, [since, at]: [UnixMs; 2]) -> bool {
    let [first, .., last] = &series.surveys[..] else { return false };
    let end = series.subject.end.map_or(at, |end| end.at_ms.min(at));
    series.surveys.len() >= MIN_SURVEYS
        && last.at_ms.saturating_sub(first.at_ms) >= MIN_HISTORY_MS * 3 / 4
        && end.saturating_sub(last.at_ms) <= (end.saturating_sub(since) / 4).max(MAX_SURVEY_AGE_MS)
}

/// A process is surveyed when it changes. So if its `points` show no change since its last survey, that
/// still holds, and is repeated at their end.
fn up_to_date(series: &Series, points: &[Point]) -> Series {
    let mut series = series.clone();
    if let (Some(last), Some(end)) = (series.surveys.last(), points.last()) {
        let since = points.iter().filter(|point| start_of(point.end) > last.at_ms);
        let is_same = |point: &Point| {
            point.levels.resident_bytes.abs_diff(end.levels.resident_bytes) < STILL_BYTES
        };
        if since.clone().count() >= STILL_POINTS && since.clone().all(is_same) {
            series.surveys.push(Survey { at_ms: start_of(end.end), ..last.clone() });
        }
    }
    series
}

pub(super) fn judge(
    selection: &Selection,
    profile: &Profile,
    summaries: &[Summary],
    points: &Points,
    series: &[Series],
    suspects: &mut Vec<Suspect>,
) -> Judged {
    let mut judged = Judged::default();
    let window = [profile.window.since, profile.window.at].map(start_of);
    let cgroups = || series.iter().filter(|it| it.subject.is_cgroup() && is_enough(it, window));
    let is_held = |subject: &Subject| cgroups().any(|cgroup| cgroup.subject.holds(subject));
    for trace in &profile.traces {
        let points = points.get(&trace.id).map_or(&[][..], Vec::as_slice);
        let stored = series.iter().find(|it| it.subject.trace == Some(trace.id));
        let subject = stored.map_or_else(|| Subject::of_trace(trace), |it| it.subject.clone());
        let surveyed = stored.map(|it| up_to_date(it, points)).filter(|it| is_enough(it, window));
        let series = surveyed.unwrap_or_else(|| Series {
            surveys: points.iter().map(|point| Survey::from_point(&subject, point)).collect(),
            subject: subject.clone(),
        });
        let mut own: Vec<Suspect> = suspects.extract_if(.., |it| it.trace == trace.id).collect();
        judged.add_process(trace, &series, points, &mut own, is_held(&subject));
        suspects.append(&mut own);
    }
    let filter = &selection.query.filter;
    let names_processes = !filter.pids.is_empty() || filter.trace.is_some();
    for cgroup in cgroups() {
        judged.add_cgroup(cgroup);
        let traced: Vec<&Series> =
            series.iter().filter(|it| cgroup.subject.holds(&it.subject)).collect();
        if !names_processes {
            workers::judge_cgroup(cgroup, &traced, &mut judged);
        }
    }
    for cgroup in series.iter().filter(|it| it.subject.is_cgroup() && !is_enough(it, window)) {
        judged.add_thin_cgroup(cgroup);
    }
    let of_trace = |it: &Series| Some((it.subject.trace?, it.surveys.last()?.share_bytes));
    let shares: BTreeMap<_, _> = series.iter().filter_map(of_trace).collect();
    let is_apart = |summary: &&Summary| {
        let own = series.iter().find(|it| it.subject.trace == Some(summary.trace.id));
        own.map_or(cgroups().next().is_none(), |it| !is_held(&it.subject))
    };
    workers::judge_traces(
        &summaries.iter().filter(is_apart).collect::<Vec<_>>(),
        &shares,
        window,
        &mut judged,
    );
    judged
}
