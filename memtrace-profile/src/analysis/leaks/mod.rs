//! Tells leaks from caches, batches, start-up tables and noise, by history and the age of each byte.

mod group;
mod verdict;

use std::collections::HashMap;

use serde::Serialize;

use self::group::Finding;
use super::labels::Labels;
use crate::profile::{Frame, Metric, Profile, Sample, Slice};
use crate::query::{At, Selection};
use crate::text::printable;
use crate::trace::{Loss, Summary, TraceId};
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
    /// Whether one that lived long enough could not.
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

        let labels = Labels::by_function(&profile);
        let (mut suspects, mut notices, mut has_verdict, mut has_gaps) =
            (Vec::new(), Vec::new(), false, false);
        let is_covered =
            |summary: &&Summary| profile.traces.iter().any(|trace| trace.id == summary.trace.id);
        for summary in summaries.iter().filter(is_covered) {
            let (too_short, flaw) = (too_short(&profile, summary), flaw(&profile, summary));
            has_gaps |= too_short.is_none() && flaw.is_some();
            if let Some(reason) = flaw.or(too_short) {
                notices.push(format!("no verdict on {}: {reason}", summary.trace));
                continue;
            }
            has_verdict = true;
            let samples = samples.remove(&summary.trace.id).unwrap_or_default();
            let findings = group::find(&samples, &labels);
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
    let others = all.iter().filter(shares_it).map(|other| other.totals.levels.anonymous_bytes);
    Some(totals.levels.limit_bytes?.saturating_sub(others.sum()))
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
