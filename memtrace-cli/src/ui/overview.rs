//! What the page opens on: the verdict of `leaks`, the account of `explain`, the last scan of `heap` and the
//! timeline, all as of one moment.

use memtrace_profile::analysis::explain::{Explanation, Finding};
use memtrace_profile::analysis::leaks::{Extent, Leaks};
use memtrace_profile::analysis::scan::Scan;
use memtrace_profile::profile::Metric;
use memtrace_profile::query::{At, Filter, Query, Scope, Selection, SurveyQuery};
use memtrace_profile::render::explain::{self, Detail, Line};
use memtrace_profile::render::heap::Outline;
use memtrace_profile::render::leaks;
use memtrace_profile::render::notes::{Notes, Sorted};
use memtrace_profile::render::verdict::Verdict;
use memtrace_profile::time::{self, Time, UnixMs, start_of};
use memtrace_profile::trace::{EndReason, Summary, TraceId};
use memtrace_profile::{Result, Source};
use serde::Serialize;

use super::panel::Panel;
use super::timeline::Timeline;

const MAX_ENTRIES: usize = 50;
const MAX_GROUPS: usize = 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SourceKind {
    File,
    Daemon,
    /// The local daemon's data directory, which stands in while no daemon runs.
    StoppedDaemon,
}

#[derive(Serialize)]
pub(super) struct Overview {
    /// The moment at which live traces were held still. The page asks for the stacks at the same one.
    live_at_ms: Option<UnixMs>,
    /// Whether this is the stored history of a daemon that has stopped.
    is_stand_in: bool,
    /// Whether the source is a file in which every trace has ended, so that asking again would bring nothing new.
    is_final: bool,
    /// The zone of every time in this answer: its name, and its seconds ahead of UTC.
    zone: (String, i32),
    processes: Vec<Process>,
    verdict: Panel<Judged>,
    account: Panel<Account>,
    /// The last scan of a heap, if any is stored.
    heap: Option<Scanned>,
    timeline: Panel<Timeline>,
}

#[derive(Serialize)]
struct Process {
    trace: TraceId,
    name: String,
    container: Option<String>,
    heap_bytes: u64,
    /// How and when it ended, in words.
    end: Option<String>,
    was_oom_killed: bool,
}

#[derive(Serialize)]
struct Judged {
    #[serde(flatten)]
    verdict: Verdict,
    at_ms: UnixMs,
    notes: Sorted,
}

#[derive(Serialize)]
struct Account {
    headline: String,
    all_clear: &'static str,
    lines: Vec<Line>,
    findings: Vec<Finding>,
    notes: Sorted,
}

#[derive(Serialize)]
struct Scanned {
    #[serde(flatten)]
    outline: Outline,
    notes: Sorted,
}

impl Overview {
    /// A page that is paused gives the moment at which it is `held`.
    pub(super) fn new(
        selection: Selection,
        held: Option<UnixMs>,
        source: &dyn Source,
        kind: SourceKind,
    ) -> Result<Self> {
        let mut selection = selection.with_metric(Metric::InuseSpace);
        let query = &mut selection.query;
        let summaries = source.status(&Filter { trace: None, ..query.filter.clone() })?;
        let live_at_ms = last_live_moment(&summaries, query).map(|last| held.unwrap_or(last));
        let now = Query {
            at: query.at.or(live_at_ms.map(Time::Absolute).map(At::Time)),
            ..query.clone()
        };
        // A window with an end is judged and explained as of that end, as the commands do.
        query.at = query.at.or_else(|| query.until.take().map(At::Time)).or(now.at);
        let question = SurveyQuery { query: query.clone(), cgroup: None, scope: Scope::Roots };
        let explanation = Explanation::stored(&question, source);
        let scan = Scan::stored(query, source).ok().and_then(|scans| scans.into_iter().next());
        let timeline = Timeline::new(&now, explanation.as_ref().ok(), source);
        let verdict =
            Leaks::find(&selection, Extent::Everything, source).map(|it| Judged::new(&it));
        Ok(Self {
            live_at_ms,
            is_stand_in: kind == SourceKind::StoppedDaemon,
            is_final: kind == SourceKind::File && !summaries.iter().any(|it| it.trace.is_live()),
            zone: time::zone_at(timeline.as_ref().map_or_else(|_| time::now(), Timeline::end_ms)),
            processes: summaries.iter().rev().map(Process::new).collect(),
            verdict: Panel::new(verdict, source)?,
            account: Panel::new(explanation.map(Account::new), source)?,
            heap: scan.map(|scan| Scanned {
                outline: Outline::new(&scan, MAX_GROUPS),
                notes: Notes::from_sentences(&scan.notices).sorted(),
            }),
            timeline: Panel::new(timeline, source)?,
        })
    }
}

/// The end of the last second that is stored of the live traces, if `query` follows any.
fn last_live_moment(summaries: &[Summary], query: &Query) -> Option<UnixMs> {
    let is_followed = |Summary { trace, .. }: &&Summary| {
        trace.is_live() && query.filter.trace.is_none_or(|id| id == trace.id)
    };
    let last = summaries.iter().filter(is_followed).map(|it| start_of(it.totals.end)).max();
    last.filter(|_| query.at.is_none() && !query.previous)
}

impl Process {
    fn new(Summary { trace, totals }: &Summary) -> Self {
        Self {
            trace: trace.id,
            name: trace.to_string(),
            container: trace.container.clone(),
            heap_bytes: totals.levels.heap_bytes,
            end: trace.end.map(|end| format!("{} at {}", end.reason, time::describe(end.at_ms))),
            was_oom_killed: trace.end.is_some_and(|end| end.reason == EndReason::OomKilled),
        }
    }
}

impl Judged {
    fn new(leaks: &Leaks) -> Self {
        Self {
            verdict: Verdict::new(leaks, MAX_ENTRIES),
            at_ms: start_of(leaks.profile.window.at),
            notes: leaks::notes(leaks).sorted(),
        }
    }
}

impl Account {
    fn new(explanation: Explanation) -> Self {
        Self {
            headline: explain::headline(&explanation),
            all_clear: explain::ALL_CLEAR,
            lines: explain::lines(&explanation, Detail::Brief),
            notes: Notes::from_sentences(&explanation.notices).sorted(),
            findings: explanation.findings,
        }
    }
}
