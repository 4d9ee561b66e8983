//! Answers queries from dumps, and refuses those that no dump can answer.

use std::cmp::Reverse;
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use memtrace_profile::profile::{Metric, Profile};
use memtrace_profile::query::{Filter, Query, SurveyQuery};
use memtrace_profile::time::{describe, start_of};
use memtrace_profile::trace::{Summary, Timeline, TraceId};
use memtrace_profile::units::bytes;
use memtrace_profile::{Error, Result, Source, survey};

use crate::choice::{Choice, with_list};
use crate::files;
use crate::moment::Moment;
use crate::naming::Namer;
use crate::process::Processes;
use crate::series::Series;

const MAX_LISTED_DUMPS: usize = 8;

/// Dumps that have been read and named. Each process that wrote some is a trace. A clone shares them.
#[derive(Clone)]
pub struct Dumps {
    series: Arc<[Series]>,
    /// A notice for each file that could not be read.
    left_out: Arc<[String]>,
}

impl Dumps {
    /// Reads these files, and the dumps in these directories. Binaries and their debug files are
    /// looked for in `debug_dirs` first.
    pub fn open(paths: &[PathBuf], debug_dirs: &[PathBuf]) -> Result<Self> {
        let mut processes = Processes::default();
        let left_out = files::read_each(paths, |path, written_ms, dump| {
            processes.add(path, written_ms, &dump)
        })?;
        Ok(Self::new(processes, left_out, &mut Namer::new(debug_dirs)))
    }

    pub(crate) fn new(processes: Processes, left_out: Vec<String>, namer: &mut Namer) -> Self {
        let mut processes = processes.into_vec();
        processes.sort_by_cached_key(|it| it.moments.iter().map(Moment::taken_ms).min());
        let numbered = processes.into_iter().zip(TraceId::FIRST.0..);
        let series = numbered.map(|(process, id)| Series::new(TraceId(id), process, namer));
        Self { series: series.collect(), left_out: left_out.into() }
    }

    fn matching(&self, filter: &Filter) -> Result<Vec<&Series>> {
        let matcher = filter.matcher()?;
        Ok(self.series.iter().filter(|series| matcher(series.trace())).collect())
    }

    fn covered(&self, query: &Query) -> Result<Vec<&Series>> {
        let matching = self.matching(&query.filter)?;
        if matching.is_empty() {
            let all = Vec::from_iter(self.series.iter());
            return Err(Error::NotCovered(with_list("no trace matches", &all)));
        }
        Ok(matching)
    }

    fn sum(&self, choice: &Choice<'_>, metric: Metric) -> Result<Profile> {
        let Choice { spans, window, notices } = choice;
        let mut profile = Profile {
            metric,
            window: *window,
            watched_ms: start_of(window.until) - start_of(window.since),
            notices: [notices, &self.left_out[..]].concat(),
            ..Profile::default()
        };
        spans.iter().for_each(|&(series, span)| series.add_to(&mut profile, span));
        profile.samples.sort_by_key(|sample| Reverse(sample.value));
        // Reports take differences of totals as signed numbers.
        if i64::try_from(profile.total()).is_err() {
            let problem =
                "the dumps' figures are too large to add up. Choose a process with --trace";
            return Err(Error::Invalid(problem.to_owned()));
        }
        Ok(profile)
    }
}

/// Lists the times that `--at` and `--since` can choose from.
fn last_dumps(series: &Series) -> String {
    let points = series.points();
    let last = points[points.len().saturating_sub(MAX_LISTED_DUMPS)..].iter();
    let each =
        last.map(|it| format!("{} at {}", bytes(it.levels.heap_bytes), describe(start_of(it.end))));
    format!("the latest dumps hold {}", Vec::from_iter(each).join("; "))
}

impl Source for Dumps {
    fn status(&self, filter: &Filter) -> Result<Vec<Summary>> {
        let summary = |series: &Series| {
            let mut summary = series.summary();
            let notice = "a dump does not tell the resident size, the mappings or its own cost";
            summary.trace.notices.extend([last_dumps(series), notice.to_owned()]);
            summary.trace.notices.extend_from_slice(&self.left_out);
            summary
        };
        Ok(self.matching(filter)?.into_iter().map(summary).collect())
    }

    fn profile(&self, query: &Query) -> Result<Profile> {
        if query.with_history {
            return Err(Error::Invalid(
                "a dump does not say how old its blocks are, and only that tells a leak from a cache. \
                 See what has grown with `memtrace diff`, or trace the program with `memtrace record`"
                    .to_owned(),
            ));
        }
        self.sum(&Choice::new(self.covered(query)?, query)?, query.metric)
    }

    /// Leaves out the metrics that a dump lacks, since an empty profile would say that they are 0.
    fn heap_profiles(&self, query: &Query) -> Result<Vec<Profile>> {
        let choice = Choice::new(self.covered(query)?, query)?;
        let is_present = |&metric: &Metric| choice.spans.iter().all(|(it, _)| it.has(metric));
        Metric::HEAP.into_iter().filter(is_present).map(|it| self.sum(&choice, it)).collect()
    }

    fn timelines(&self, query: &Query) -> Result<Vec<Timeline>> {
        let covered = self.covered(query)?;
        let end = covered.iter().map(|series| start_of(series.last_tick())).max().unwrap_or(0);
        let since = query.since.map_or(0, |time| time.counted_from(end));
        let until = query.until.map_or(end, |time| time.counted_from(end));
        let timeline = |series: &Series| {
            let mut points = series.points();
            points.retain(|point| (since..=until).contains(&start_of(point.end)));
            Timeline { trace: series.trace().clone(), points }
        };
        Ok(covered.into_iter().map(timeline).collect())
    }

    fn surveys(&self, _: &SurveyQuery) -> Result<Vec<survey::Series>> {
        Err(Error::Invalid(
            "a dump lists only the blocks of the heap, and not where the rest of the memory is. See \
             those with `memtrace top`, or run `memtrace explain --pid PID` on the live process"
                .to_owned(),
        ))
    }

    fn recording(&self, _: &Query) -> Result<File> {
        Err(Error::Invalid(
            "a recording holds the age of every block, which a dump lacks. To take a dump to another \
             machine with its names, use --format pprof"
                .to_owned(),
        ))
    }
}
