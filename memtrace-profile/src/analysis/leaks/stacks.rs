//! Judges the stacks of one metric, by the history and the age of each byte.

use std::collections::HashMap;

use super::detail::Detail;
use super::group::{self, Finding};
use super::missed::{BlockCounts, Missed};
use super::suspect::Suspect;
use super::{MIN_HISTORY_MS, levels};
use crate::analysis::labels::Labels;
use crate::profile::{Metric, Profile, Sample};
use crate::query::{Filter, Query, Selection};
use crate::text::printable;
use crate::trace::{Loss, Point, Summary, Trace, TraceId};
use crate::units::duration;
use crate::{Result, Source};

pub(super) type Points = HashMap<TraceId, Vec<Point>>;

#[derive(Default)]
pub(super) struct Verdicts {
    pub(super) suspects: Vec<Suspect>,
    /// Whether any process could be judged.
    pub(super) has_verdict: bool,
    /// Whether one that lived long enough could not, or could only in part.
    pub(super) has_gaps: bool,
    pub(super) notices: Vec<String>,
}

/// `profile` is that of the `selection`, with the histories that [could leak](group::could_leak).
pub(super) fn judge(
    selection: &Selection,
    profile: &Profile,
    summaries: &[Summary],
    points: &Points,
    source: &dyn Source,
) -> Result<Verdicts> {
    let mut samples: HashMap<TraceId, Vec<&Sample>> = HashMap::new();
    profile.samples.iter().for_each(|sample| samples.entry(sample.trace).or_default().push(sample));

    let objects = objects_if_frees_were_lost(&selection.query, profile, source)?;
    let (labels, blocks) = (Labels::by_function(profile), BlockCounts::new(&objects));
    let (mut suspects, mut notices, mut has_verdict, mut has_gaps) =
        (Vec::new(), Vec::new(), false, false);
    let is_covered =
        |summary: &&Summary| profile.traces.iter().any(|trace| trace.id == summary.trace.id);
    for summary in summaries.iter().filter(is_covered) {
        let Summary { trace, totals } = summary;
        let detail = Detail::of(points.get(&trace.id).map_or(&[], Vec::as_slice), totals);
        let (too_short, flaw) = (too_short(profile, summary), flaw(profile, summary));
        let is_old_enough = too_short.is_none();
        if let Some(reason) = flaw.or(too_short).or(detail.shortfall()) {
            has_gaps |= is_old_enough;
            notices.push(format!("no verdict on {trace}: {reason}"));
            continue;
        }
        let samples = samples.remove(&trace.id).unwrap_or_default();
        let is_filling = levels::judge_resident(detail.points()).is_some();
        let mut findings = group::find(&samples, profile, &labels, is_filling);
        if let Some(missed) = Missed::among(detail.points(), profile.metric) {
            let is_doubtful = |finding: &mut Finding<'_>| {
                missed.could_account_for(finding, blocks.bytes_per_free(finding, profile))
            };
            let doubtful: Vec<_> = findings.extract_if(.., is_doubtful).collect();
            if let Some(functions) = name_all(&doubtful, &labels) {
                has_gaps = true;
                let part = if findings.is_empty() { "" } else { "the rest of " };
                let reason = missed.explain(&functions);
                notices.push(format!("no verdict on {part}{trace}: {reason}"));
                if findings.is_empty() {
                    continue;
                }
            }
        }
        if trace.blind && profile.is_blind() {
            has_gaps = true;
            let part = if findings.is_empty() { "" } else { "the rest of " };
            notices
                .push(format!("no verdict on {part}{trace}: memtrace may not see all of its heap"));
            if findings.is_empty() {
                continue;
            }
        }
        has_verdict = true;
        notices.extend(detail.unfolded_ms().map(|milliseconds| {
            format!(
                "the verdict on {trace} rests on its last {}, since older history has been folded",
                duration(milliseconds)
            )
        }));
        notices.extend(doubt(&findings, summary));
        suspects.extend(
            findings.iter().map(|finding| Suspect::new(finding, profile, &labels, summary)),
        );
    }
    Ok(Verdicts { suspects, has_verdict, has_gaps, notices })
}

/// The points of each of the profile's traces, from the start of its window up to its moment.
pub(super) fn points(query: &Query, profile: &Profile, source: &dyn Source) -> Result<Points> {
    let ask = |filter| {
        let timelines = source.timelines(&Query { filter, until: None, ..query.clone() })?;
        Result::<_>::Ok(timelines.into_iter().map(|timeline| (timeline.trace.id, timeline.points)))
    };
    let mut points: HashMap<_, _> = ask(query.filter.clone())?.collect();
    // A trace that has ended since the profile was made is no longer among those that a query covers.
    for trace in &profile.traces {
        if !points.contains_key(&trace.id) {
            points.extend(ask(Filter { trace: Some(trace.id), ..Filter::default() })?);
        }
    }
    Ok(points)
}

/// How many blocks each stack holds, by which lost frees are weighed. Without any, this is empty.
fn objects_if_frees_were_lost(
    query: &Query,
    profile: &Profile,
    source: &dyn Source,
) -> Result<Profile> {
    if profile.metric != Metric::InuseSpace || profile.losses.get(Loss::Frees) == 0 {
        return Ok(Profile::default());
    }
    source.profile(&Query { metric: Metric::InuseObjects, with_history: false, ..query.clone() })
}

/// Names the fastest of some findings, and counts the others. `None` if there are none.
fn name_all(findings: &[Finding<'_>], labels: &Labels) -> Option<String> {
    let rate = |finding: &Finding<'_>| finding.growth.bytes_per_second;
    let fastest = findings.iter().max_by(|a, b| rate(a).total_cmp(&rate(b)))?;
    let name = printable(labels.text(fastest.function));
    Some(match findings.len() - 1 {
        0 => name.into_owned(),
        more => format!("{name} and {more} more"),
    })
}

/// Why its figures could make a leak of what is none, or hide one.
fn flaw(profile: &Profile, Summary { trace, totals }: &Summary) -> Option<String> {
    let lost = totals.flows.losses.get(Loss::Allocations);
    let flaws = [
        (
            trace.allocators.is_empty(),
            "it has no allocator that memtrace can see. Try --metric mapped_space",
        ),
        (
            profile.in_bursts && totals.flows.skipped_ms > 0,
            "it was watched in bursts, which miss frees. Trace it with --gate",
        ),
        (
            lost > totals.levels.heap_objects / 100 + 100,
            "too many of its allocations were lost. Raise --max-blocks, or sample",
        ),
    ];
    let (_, reason) =
        flaws.into_iter().find(|&(holds, _)| holds && profile.metric != Metric::MappedSpace)?;
    Some(reason.to_owned())
}

fn too_short(profile: &Profile, Summary { totals, .. }: &Summary) -> Option<String> {
    let overlap = totals.end.min(profile.window.at).since(totals.start.max(profile.window.since));
    let watched_ms = totals.flows.watched_ms.min(u64::from(overlap) * 1000);
    (watched_ms + 500 < MIN_HISTORY_MS).then(|| {
        format!(
            "there is only {} of history, and a verdict takes {}",
            duration(watched_ms),
            duration(MIN_HISTORY_MS)
        )
    })
}

/// A trace cannot see the frees of what is older than itself.
fn doubt(findings: &[Finding<'_>], Summary { trace, totals }: &Summary) -> Option<String> {
    const NOISE_BYTES: u64 = 8 << 20;
    let kept: u64 = findings.iter().map(|finding| finding.growth.bytes).sum();
    let growth = (totals.levels.resident_bytes + totals.levels.swapped_bytes)
        .saturating_sub(trace.resident_at_attach);
    let is_replacing =
        (NOISE_BYTES..trace.resident_at_attach).contains(&kept) && growth < kept / 10;
    (is_replacing && !trace.has_allocator(Trace::GO)).then(|| {
        format!("the resident memory of {trace} has not grown with its suspects: they may be replacing memory from before the trace, as a full cache does")
    })
}
