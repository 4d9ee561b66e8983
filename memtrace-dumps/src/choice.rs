//! Chooses the dumps that answer a query, or says what the dumps lack for it.

use std::cmp::Reverse;

use memtrace_profile::profile::{Metric, Window};
use memtrace_profile::query::{At, Query};
use memtrace_profile::time::{self, Tick, Time, start_of, tick_of};
use memtrace_profile::{Error, Result};

use crate::dump::Format;
use crate::moment::Moment;
use crate::series::{Series, Span};

/// An error lists this many processes.
const MAX_LISTED: usize = 8;

pub(crate) struct Choice<'a> {
    /// There is at least one, in the order of the traces' IDs.
    pub(crate) spans: Vec<(&'a Series, Span<'a>)>,
    pub(crate) window: Window,
    pub(crate) notices: Vec<String>,
}

impl<'a> Choice<'a> {
    /// Chooses among the series that match the query's filter, of which there must be one.
    pub(crate) fn new(mut covered: Vec<&'a Series>, query: &Query) -> Result<Self> {
        let (metric, all) = (query.metric, covered.clone());
        covered.retain(|series| series.has(metric));
        let end = covered.iter().map(|series| series.last_tick()).max();
        let end = end.ok_or_else(|| lacks_metric(&all, metric))?;
        let mut notices =
            Vec::from_iter((covered.len() < all.len()).then(|| {
                format!("the dumps that have no figures for {} are left out", metric.name())
            }));
        if query.previous {
            covered.retain(|series| series.last_tick() == end);
        }
        let at = match query.at {
            None => end,
            Some(At::Time(time)) => tick_of(time.counted_from(start_of(end))).min(end),
            Some(At::Peak) => {
                let peak = peak(&covered, metric);
                covered.retain(|series| series.last_tick() >= peak);
                peak
            }
        };
        let tick = |time: Time| tick_of(time.counted_from(start_of(at)));
        let (since, until) = (query.since.map(tick), query.until.map_or(at, tick).min(at));

        let spans: Vec<_> =
            covered.iter().filter_map(|&it| Some((it, span(it, metric, since, until)?))).collect();
        let ends = spans.iter().filter_map(|(_, span)| span.added.last()).map(Moment::tick);
        // `diff` would take `Error::NotCovered` to mean that the heap was empty then, which no dump shows.
        let until = ends.max().ok_or_else(|| Error::Invalid(no_dumps(&covered, since, until)))?;
        let starts = spans.iter().map(|(series, span)| match (span.base, metric) {
            (Some(base), _) => base.tick(),
            (None, Metric::Cpu) => span.added[0].tick(),
            (None, _) => series.first_tick(),
        });
        let window = Window { since: starts.min().unwrap_or(until), until, at: until };
        notices.splice(..0, meaning(&spans, metric));
        Ok(Self { spans, window, notices })
    }
}

fn span(series: &Series, metric: Metric, since: Option<Tick>, until: Tick) -> Option<Span<'_>> {
    let moments = series.up_to(until);
    let (last, earlier) = (moments.len().checked_sub(1)?, since.map(|it| series.up_to(it).len()));
    // A profile of CPU time covers only its own stretch of time. Any other dump sums all that came before.
    if metric == Metric::Cpu {
        let added = moments.get(earlier.unwrap_or(0)..).filter(|added| !added.is_empty())?;
        return Some(Span { base: None, added });
    }
    let base = earlier.map(|count| count.saturating_sub(1));
    base.is_none_or(|base| base < last)
        .then(|| Span { base: base.map(|base| &moments[base]), added: &moments[last..] })
}

/// The latest tick with the largest total. A process counts from its first dump to its last.
fn peak(covered: &[&Series], metric: Metric) -> Tick {
    let level = match metric {
        Metric::InuseObjects | Metric::AllocObjects => Metric::InuseObjects,
        Metric::InuseSpace | Metric::AllocSpace | Metric::Cpu => Metric::InuseSpace,
        Metric::MappedSpace => Metric::MappedSpace,
    };
    let total = |tick: Tick| -> u128 {
        let running = covered.iter().filter(|series| series.last_tick() >= tick);
        running.filter_map(|it| it.up_to(tick).last()).map(|it| u128::from(it.total(level))).sum()
    };
    let ticks = covered.iter().flat_map(|series| series.moments()).map(Moment::tick);
    ticks.max_by_key(|&tick| (total(tick), tick)).unwrap_or(Tick::MAX)
}

/// Says which dumps a report shows, unless there is only one that it could show.
fn meaning(spans: &[(&Series, Span<'_>)], metric: Metric) -> Vec<String> {
    let mut notices = Vec::new();
    match spans {
        [(series, Span { base, added: [.., last] })] if series.moments().len() > 1 => {
            let (name, count) = (last.file_name(), series.moments().len());
            let number = series.up_to(last.tick()).len();
            notices.push(match base {
                Some(base) => format!("this is the change from {} to {name}", base.file_name()),
                None if metric == Metric::Cpu => format!("this sums the profiles up to {name}"),
                None => format!("this is {name}, dump {number} of {count}"),
            });
        }
        [] | [_] => {}
        _ => notices.push(format!(
            "this sums the dumps of {} processes, which need not have run at the same time. \
             `memtrace status` lists them, and --trace chooses one",
            spans.len()
        )),
    }
    if metric.is_outstanding() && spans.iter().any(|(_, span)| span.base.is_some()) {
        notices.push(
            "a dump does not say when its blocks were allocated, so this shows what each stack gained, \
             and leaves out those that shrank"
                .to_owned(),
        );
    }
    notices
}

fn lacks_metric(all: &[&Series], metric: Metric) -> Error {
    let present = Metric::ALL.into_iter().filter(|&it| all.iter().any(|series| series.has(it)));
    let present: Vec<_> = present.map(Metric::name).collect();
    let is_alloc = matches!(metric, Metric::AllocSpace | Metric::AllocObjects);
    let remedy = match all.first().map(|series| series.format()) {
        Some(Format::Jemalloc) if is_alloc => "add prof_accum:true to MALLOC_CONF",
        Some(Format::HeapSample) if is_alloc => "run the program with HEAPPROFILE",
        Some(_) | None => "trace the program with `memtrace record`",
    };
    Error::NotCovered(format!(
        "the dumps have no figures for {0}. Choose --metric from {1}. To get {0}, {remedy}",
        metric.name(),
        present.join(", ")
    ))
}

fn no_dumps(covered: &[&Series], since: Option<Tick>, until: Tick) -> String {
    let describe = |tick| time::describe(start_of(tick));
    let problem = match since {
        Some(since) => format!(
            "a dump does not say when its blocks were allocated, so --since takes two dumps of a \
             process, and there are no two for {} to {}",
            describe(since),
            describe(until)
        ),
        None => format!("there is no dump from {} or earlier", describe(until)),
    };
    with_list(&problem, covered)
}

/// Adds to a problem what there is to choose from.
pub(crate) fn with_list(problem: &str, all: &[&Series]) -> String {
    let mut newest = all.to_vec();
    newest.sort_by_key(|series| Reverse(series.last_tick()));
    let mut message = format!("{problem}. Choose from what the dumps cover:");
    for series in newest.iter().take(MAX_LISTED) {
        let (trace, first, last) = (series.trace(), series.first_tick(), series.last_tick());
        let times = time::describe_range(start_of(first), start_of(last));
        message += &format!("\n  trace {}: {trace}, {}, {times}", trace.id, trace.probes);
    }
    if all.len() > MAX_LISTED {
        message +=
            &format!("\n  and {} more, which `memtrace status` lists", all.len() - MAX_LISTED);
    }
    message
}
