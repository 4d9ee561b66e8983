//! Judges all growth. The ledger tells leaks from caches, batches and noise by the age of each byte, and
//! names their stacks. The surveys say how much of the growth that explains, and where the rest is.

mod account;
mod adjust;
mod cleared;
mod detail;
mod doubling;
mod free_share;
mod group;
mod hints;
mod holders;
mod levels;
mod missed;
mod origin;
mod parts;
mod pools;
mod sift;
mod stacks;
mod subjects;
mod suspect;
mod tracks;
mod verdict;
mod workers;

pub use self::account::{Account, PartGrowth};
pub use self::cleared::cleared;
pub use self::holders::{add_holders, can_be_scanned};
pub use self::origin::cut_at_origins;
pub(crate) use self::origin::of as origin_of;
use self::parts::Judged;
pub use self::pools::Pool;
use self::stacks::{Points, Verdicts};
pub use self::suspect::{Suspect, SuspectKind};
use super::explain::Finding;
use crate::profile::{Metric, Profile};
use crate::query::{At, Scope, Selection, SurveyQuery};
use crate::survey::Series;
use crate::trace::Summary;
use crate::units::rate;
use crate::{Result, Source};

pub const MIN_HISTORY_MS: u64 = 20_000;

/// What is to be judged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extent {
    /// The heap, the mappings and every part of the surveys.
    Everything,
    /// Only the stacks of the query's metric.
    Metric,
}

pub struct Leaks {
    /// The profile of the query's metric.
    pub profile: Profile,
    pub account: Account,
    /// Worst first, in both lists.
    pub suspects: Vec<Suspect>,
    pub findings: Vec<Finding>,
    /// Whether any process could be judged.
    pub has_verdict: bool,
    /// Whether one that lived long enough could not, or could only in part.
    pub has_gaps: bool,
    /// Whether every part was judged, and none grows at all.
    pub is_still: bool,
    /// How fast the suspects and the findings grow together, with those that are too small to be listed.
    pub bytes_per_second: f64,
    pub notices: Vec<String>,
    /// Whether `--focus` or `--ignore` has left stacks out. The account still covers all memory.
    pub is_narrowed: bool,
    /// Whether the text is to show CPython's own C frames. The suspects have them in any case.
    pub shows_interpreter: bool,
}

impl Leaks {
    pub fn find(selection: &Selection, extent: Extent, source: &dyn Source) -> Result<Self> {
        let mut selection = selection.clone();
        selection.query.with_history = true;
        // Growth that was cut off before the window's moment would pass for having stopped.
        if selection.query.at.is_none() {
            selection.query.at = selection.query.until.take().map(At::Time);
        }
        let profile = selection.sifted_profile(source, group::could_leak)?;
        let summaries = source.status(&selection.query.filter)?;
        let points = stacks::points(&selection.query, &profile, source)?;
        let mut verdicts = stacks::judge(&selection, &profile, &summaries, &points, source)?;
        if extent == Extent::Everything {
            add_mappings(&mut verdicts, &selection, &summaries, &points, source)?;
        }
        let Verdicts { mut suspects, has_verdict, mut has_gaps, mut notices } = verdicts;

        let question =
            SurveyQuery { query: selection.query.clone(), cgroup: None, scope: Scope::Traces };
        let (series, failure) = source
            .surveys(&question)
            .map_or_else(|error| (Vec::new(), Some(error)), |it| (it, None));
        let Judged { mut account, mut findings, doubts, mut gaps, .. } =
            subjects::judge(&selection, &profile, &summaries, &points, &series, &mut suspects);
        gaps.extend(failure.map(|error| format!("no verdict on what only surveys show: {error}")));
        // Growth under the stacks that the user has left out would come back as a finding.
        let is_narrowed = selection.focus.is_some() || selection.ignore.is_some();
        let judges_parts = extent == Extent::Everything && !is_narrowed;
        let is_still = judges_parts && doubts.is_empty();
        if judges_parts {
            has_gaps |= !gaps.is_empty();
            // A doubt qualifies what the stacks have shown, so it means nothing where those were not judged.
            notices.extend(gaps.into_iter().chain(doubts.into_iter().filter(|_| has_verdict)));
        } else {
            findings.clear();
        }
        findings.iter_mut().for_each(|finding| hints::add_stack(finding, &profile));

        let mut suspects = sift::merge(suspects);
        findings.sort_by(|a, b| b.speed().total_cmp(&a.speed()));
        let bytes_per_second = suspects
            .iter()
            .map(|it| it.bytes_per_second)
            .chain(findings.iter().map(Finding::speed))
            .sum();
        let trifles = sift::drop_trifles(&mut suspects, &mut findings, account.bytes.max(0) as u64);
        account.finish(findings.iter().map(|it| it.bytes).fold(0, u64::saturating_add));
        if trifles.count > 0 {
            let (count, speed) = (trifles.count, rate(trifles.bytes_per_second));
            notices.push(format!("what is trivial beside the growth is not listed: {count} more, with {speed} together"));
        }
        for suspect in &mut suspects {
            let room = room(suspect, &summaries, &series);
            suspect.seconds_to_limit =
                room.map(|room| (room as f64 / suspect.bytes_per_second) as u64);
        }
        let has_verdict = has_verdict || !suspects.is_empty() || !findings.is_empty();
        let is_still = is_still && trifles.count == 0;
        Ok(Self {
            profile,
            account,
            suspects,
            findings,
            has_verdict,
            has_gaps,
            is_still,
            bytes_per_second,
            notices,
            is_narrowed,
            shows_interpreter: selection.shows_interpreter,
        })
    }
}

/// Adds the verdicts on the mappings to those on the heap.
fn add_mappings(
    verdicts: &mut Verdicts,
    selection: &Selection,
    summaries: &[Summary],
    points: &Points,
    source: &dyn Source,
) -> Result<()> {
    let selection = selection.with_metric(Metric::MappedSpace);
    let mapped = match selection.sifted_profile(source, group::could_leak) {
        // The last trace has ended since the heap was asked for.
        Err(crate::Error::NotCovered(_)) => return Ok(()),
        profile => stacks::judge(&selection, &profile?, summaries, points, source)?,
    };
    verdicts.suspects.extend(mapped.suspects);
    verdicts.has_gaps |= mapped.has_gaps;
    let new: Vec<String> =
        mapped.notices.into_iter().filter(|it| !verdicts.notices.contains(it)).collect();
    verdicts.notices.extend(new);
    Ok(())
}

/// What is left of the limit of a suspect's process.
fn room(suspect: &Suspect, all: &[Summary], series: &[Series]) -> Option<u64> {
    let own = series.iter().find(|it| it.subject.trace == Some(suspect.trace));
    if let Some(usage) = own.and_then(|it| it.surveys.last()?.usage) {
        return usage.room_bytes;
    }
    // Without a survey, only the traced processes that share the limit are known.
    let Summary { trace, totals } = all.iter().find(|it| it.trace.id == suspect.trace)?;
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
