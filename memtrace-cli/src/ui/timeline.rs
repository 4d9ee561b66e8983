//! The page's timeline: the memory stacked by part, the traced heap, and the limit.

use memtrace_profile::analysis::explain::{Bands, Explanation};
use memtrace_profile::query::{Query, Scope, SurveyQuery};
use memtrace_profile::survey::{Series, Subject};
use memtrace_profile::time::{UnixMs, start_of};
use memtrace_profile::trace;
use memtrace_profile::{Error, Result, Source};
use serde::Serialize;

/// A longer history is shown at no more than this many even steps.
const MAX_STEPS: u64 = 600;

#[derive(Serialize)]
pub(super) struct Timeline {
    moments: Vec<UnixMs>,
    bands: Bands,
    /// What the traces had seen allocated and not freed, at each of those moments.
    heap: Vec<u64>,
    limit_bytes: Option<u64>,
    /// The part of the timeline that `--since` and `--until` have chosen, if they were given.
    window: Option<[UnixMs; 2]>,
}

impl Timeline {
    /// All the history that `query` covers. The bands are those of the subjects of `explanation`.
    pub(super) fn new(
        query: &Query,
        explanation: Option<&Explanation>,
        source: &dyn Source,
    ) -> Result<Self> {
        let whole = Query { since: None, until: None, ..query.clone() };
        let mut series = match explanation {
            Some(explanation) => surveys(&whole, explanation, source)?,
            None => Vec::new(),
        };
        let traces = match source.timelines(&whole) {
            // A cgroup that was only watched has surveys, and no trace.
            Err(Error::NotCovered(_)) if !series.is_empty() => Vec::new(),
            traces => traces?,
        };
        if series.is_empty() {
            series = traces.iter().map(Series::from_points).collect();
        }
        let points =
            traces.iter().flat_map(|it| &it.points).flat_map(|it| [it.start, it.end].map(start_of));
        let known = points.chain(series.iter().flat_map(|it| &it.surveys).map(|it| it.at_ms));
        let (start, end) = (known.clone().min().unwrap_or(0), known.max().unwrap_or(0));
        let step = (end - start).div_ceil(MAX_STEPS).max(1).next_multiple_of(1000);
        let steps = (0..=(end - start) / step).rev();
        let moments: Vec<UnixMs> = steps.map(|back| end - back * step).collect();
        let edges = [query.since, query.until].map(|time| time.map(|it| it.counted_from(end)));
        Ok(Self {
            bands: Bands::new(&series, &moments),
            heap: moments.iter().map(|&moment| heap_at(&traces, moment)).collect(),
            limit_bytes: explanation.and_then(Explanation::limit_bytes),
            window: (edges != [None; 2])
                .then(|| [edges[0].unwrap_or(start), edges[1].unwrap_or(end)]),
            moments,
        })
    }

    pub(super) fn end_ms(&self) -> UnixMs {
        self.moments.last().copied().unwrap_or(0)
    }
}

/// Every stored survey of the subjects that `explanation` is about.
fn surveys(query: &Query, explanation: &Explanation, source: &dyn Source) -> Result<Vec<Series>> {
    let question = SurveyQuery { query: query.clone(), cgroup: None, scope: Scope::Everything };
    // A subject may have ended since it was explained, so its end is not compared.
    let key = |it: &Subject| Subject { end: None, ..it.clone() };
    let explained: Vec<Subject> = explanation.subjects.iter().map(|(it, _)| key(it)).collect();
    let mut series = source.surveys(&question)?;
    series.retain(|it| explained.contains(&key(&it.subject)));
    Ok(series)
}

fn heap_at(traces: &[trace::Timeline], moment: UnixMs) -> u64 {
    let of_one = |trace::Timeline { trace, points }: &trace::Timeline| {
        let last = points[..points.partition_point(|it| start_of(it.end) <= moment)].last()?;
        let is_gone = !trace.is_live() && start_of(points.last()?.end) < moment;
        (!is_gone).then_some(last.levels.heap_bytes)
    };
    traces.iter().filter_map(of_one).fold(0, u64::saturating_add)
}
