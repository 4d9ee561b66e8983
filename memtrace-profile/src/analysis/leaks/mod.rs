//! Tells leaks from caches, batches, start-up tables and noise, by history and the age of each byte.

mod detail;
mod group;
mod missed;
mod verdict;

use std::collections::HashMap;

use serde::Serialize;

use self::detail::Detail;
use self::group::Finding;
use self::missed::{BlockCounts, Missed};
use super::labels::Labels;
use crate::profile::{Frame, Metric, Profile, Sample, Slice};
use crate::query::{At, Filter, Query, Selection};
use crate::text::printable;
use crate::trace::{Loss, Point, Summary, TraceId};
use crate::units::{self, duration};
use crate::{Result, Source};

pub const MIN_HISTORY_MS: u64 = 20_000;
const SPARKLINE_POINTS: u64 = 20;

pub struct Leaks {
    pub profile: Profile,
    /// Worst first.
    pub suspects: Vec<Suspect>,
    /// Whether any process could be judged.
    pub has_verdict: bool,
    /// Whether one that lived long enough could not, or could only in part.
    pub has_gaps: bool,
    pub notices: Vec<String>,
}

#[derive(Serialize)]
pub struct Suspect {
    /// Of the stack that has kept the most, outermost first.
    pub stack: Vec<String>,
    pub bytes: u64,
    pub bytes_per_second: f64,
    /// The function that all its stacks share.
    pub function: String,
    pub stacks: usize,
    pub trace: TraceId,
    pub pid: u32,
    pub process: String,
    pub evidence: String,
    pub limit_bytes: Option<u64>,
    /// At this suspect's rate alone.
    pub seconds_to_limit: Option<u64>,
    /// What it held, at even steps through the window.
    pub history: Vec<u64>,
    pub frames: Vec<Frame>,
}

impl Leaks {
    pub fn find(selection: &Selection, source: &dyn Source) -> Result<Self> {
        let mut selection = selection.clone();
        selection.query.with_history = true;
        // Growth that was cut off before the window's moment would pass for having stopped.
        if selection.query.at.is_none() {
            selection.query.at = selection.query.until.take().map(At::Time);
        }
        let profile = selection.profile(source)?;
        let summaries = source.status(&selection.query.filter)?;
        let mut samples: HashMap<TraceId, Vec<&Sample>> = HashMap::new();
        profile
            .samples
            .iter()
            .for_each(|sample| samples.entry(sample.trace).or_default().push(sample));

        let points = points(&selection.query, &profile, source)?;
        let objects = objects_if_frees_were_lost(&selection.query, &profile, source)?;
        let (labels, blocks) = (Labels::by_function(&profile), BlockCounts::new(&objects));
        let (mut suspects, mut notices, mut has_verdict, mut has_gaps) =
            (Vec::new(), Vec::new(), false, false);
        let is_covered =
            |summary: &&Summary| profile.traces.iter().any(|trace| trace.id == summary.trace.id);
        for summary in summaries.iter().filter(is_covered) {
            let Summary { trace, totals } = summary;
            let detail = Detail::of(points.get(&trace.id).map_or(&[], Vec::as_slice), totals);
            let (too_short, flaw) = (too_short(&profile, summary), flaw(&profile, summary));
            let is_old_enough = too_short.is_none();
            if let Some(reason) = flaw.or(too_short).or(detail.shortfall()) {
                has_gaps |= is_old_enough;
                notices.push(format!("no verdict on {trace}: {reason}"));
                continue;
            }
            let samples = samples.remove(&trace.id).unwrap_or_default();
            let mut findings = group::find(&samples, &labels);
            if let Some(missed) = Missed::among(detail.points(), profile.metric) {
                let is_doubtful = |finding: &mut Finding<'_>| {
                    missed.could_account_for(finding, blocks.bytes_per_free(finding, &profile))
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
                notices.push(format!(
                    "no verdict on {part}{trace}: memtrace may not see all of its heap"
                ));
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
            notices.extend(
                doubt(&findings, summary).into_iter().chain(growing_buffer(&samples, &profile)),
            );
            let room = room(summary, &summaries);
            suspects.extend(
                findings
                    .iter()
                    .map(|finding| Suspect::new(finding, &profile, &labels, summary, room)),
            );
        }
        suspects.sort_by(|a, b| b.bytes_per_second.total_cmp(&a.bytes_per_second));
        Ok(Self { profile, suspects, has_verdict, has_gaps, notices })
    }

    pub fn bytes_per_second(&self) -> f64 {
        self.suspects.iter().map(|suspect| suspect.bytes_per_second).sum()
    }
}

/// The points of each of the profile's traces, from the start of its window up to its moment.
fn points(
    query: &Query,
    profile: &Profile,
    source: &dyn Source,
) -> Result<HashMap<TraceId, Vec<Point>>> {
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

/// What is left of its limit, beside the traced processes that share that.
fn room(Summary { trace, totals }: &Summary, all: &[Summary]) -> Option<u64> {
    let shares_it = |other: &&Summary| {
        other.trace.id == trace.id
            || trace.is_live()
                && other.trace.is_live()
                && other.trace.container == trace.container
                && other.totals.levels.limit_bytes == totals.levels.limit_bytes
    };
    let levels = || all.iter().filter(shares_it).map(|other| &other.totals.levels);
    let anonymous: u64 = levels().map(|levels| levels.anonymous_bytes).sum();
    // Processes that share memory each count the same pages.
    let shared = levels().map(|levels| levels.shared_bytes).max().unwrap_or(0);
    Some(totals.levels.limit_bytes?.saturating_sub(anonymous).saturating_sub(shared))
}

/// The largest of those that get no verdict, if it is worth a word.
fn growing_buffer(samples: &[&Sample], profile: &Profile) -> Option<String> {
    let sample = samples
        .iter()
        .filter(|sample| sample.value >= 1 << 20 && verdict::is_growing_buffer(&sample.history))
        .find(|sample| verdict::judge(&sample.history).is_none())?;
    let names = profile.names_of(sample);
    let name = names.iter().rfind(|name| group::is_telling(name)).or(names.last())?;
    Some(format!(
        "a buffer of {} has grown again and again, to {}. See whether anything bounds it",
        printable(name),
        units::bytes(sample.value)
    ))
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
    ((NOISE_BYTES..trace.resident_at_attach).contains(&kept) && growth < kept / 10).then(|| {
        format!("the resident memory of {trace} has not grown with its suspects: they may be replacing memory from before the trace, as a full cache does")
    })
}

impl Suspect {
    fn new(
        finding: &Finding<'_>,
        profile: &Profile,
        labels: &Labels,
        summary: &Summary,
        room: Option<u64>,
    ) -> Self {
        let (Summary { trace, totals }, growth) = (summary, finding.growth);
        let old = match growth.lifetime_seconds {
            _ if growth.is_buffer => "it is one buffer that never shrinks".to_owned(),
            0 => "it frees next to nothing".to_owned(),
            age => format!(
                "next to nothing that outlives {} is ever freed",
                duration(u64::from(age) * 1000)
            ),
        };
        Self {
            stack: profile.names_of(finding.samples[0]),
            bytes: growth.bytes,
            bytes_per_second: growth.bytes_per_second,
            function: labels.text(finding.function).to_owned(),
            stacks: finding.samples.len(),
            trace: trace.id,
            pid: trace.pid,
            process: trace.name.clone(),
            evidence: format!(
                "It has kept {} for {} without levelling off, and {old}.",
                units::rate(growth.bytes_per_second),
                duration(u64::from(growth.seconds) * 1000)
            ),
            limit_bytes: totals.levels.limit_bytes,
            seconds_to_limit: room.map(|room| (room as f64 / growth.bytes_per_second) as u64),
            history: evenly(&finding.history),
            frames: profile.frames_of(finding.samples[0]).cloned().collect(),
        }
    }
}

fn evenly(history: &[Slice]) -> Vec<u64> {
    let mut end = 0;
    let ends: Vec<u64> = history
        .iter()
        .map(|slice| {
            end += u64::from(slice.seconds);
            end
        })
        .collect();
    let at = |point| {
        history.get(ends.partition_point(|&slice_end| slice_end * SPARKLINE_POINTS < end * point))
    };
    (1..=SPARKLINE_POINTS).filter_map(|point| Some(at(point)?.held)).collect()
}
