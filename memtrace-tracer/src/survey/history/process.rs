//! One traced process, from one survey to the next.

use std::sync::Arc;
use std::time::{Duration, Instant};

use memtrace_profile::record::SurveyUpdate;
use memtrace_profile::survey::Subject;
use memtrace_profile::time;

use super::handle::{Desk, LastTick, Watch};
use super::pace::{Interest, Pace, Rhythm, Shares, differ, exceed};
use crate::model::{Budget, Pid};
use crate::survey::group::anonymous_bytes;
use crate::survey::images::Outlines;
use crate::survey::inventory::Inventory;
use crate::survey::live::of_process;
use crate::survey::process::{self, Depth, Request};
use crate::target::thread_cpu_time;
use crate::target::{Cgroup, Footprint, MemoryCgroup, Process};

/// Surveys may take this much of a trace's budget. The governor keeps all else under 0.8 of it.
const BUDGET_SHARE: f64 = 0.1;
/// They usually take no more than this share of the CPU time that the process can get.
const USUAL_SHARE: f64 = 0.002;
/// A process whose surveys come faster than this is looked at even while its trace dozes.
const BRISK: Duration = Duration::from_secs(8);
const RHYTHM: Rhythm = Rhythm {
    // A process whose memory stands still needs few surveys, since its trace shows that it does.
    when_still: |_| Duration::from_secs(300),
    after_change: |gap| (gap / 2).min(Duration::from_secs(60)),
    // A verdict on growth needs six surveys in its window, and one in the last quarter of that. The window is
    // usually the whole trace, or its last ten minutes.
    patience: |interest, age| match interest {
        Interest::Keen => (age / 5).min(Duration::from_secs(60)),
        Interest::Routine => Duration::MAX,
    },
};

pub(super) struct TracedProcess {
    process: Process,
    tick: Arc<LastTick>,
    /// Whether a tick has come since the last look. None does while the trace dozes.
    has_news: bool,
    watch: Option<Watch>,
    pace: Pace,
    footprint: Footprint,
    /// The footprint at the last look.
    bytes: u64,
    /// The footprint at the last census.
    at_census: u64,
    last: Option<Last>,
    tried_at: Option<Instant>,
}

/// What is kept of a process's last survey.
struct Last {
    inventory: Inventory,
    /// Its anonymous memory as the survey began, and all that the survey found it to hold.
    anonymous_bytes: u64,
    held_bytes: u64,
}

/// The shares of a process that has this budget, and can get so much of a core.
fn shares(Budget(budget): Budget, cores: f64) -> Shares {
    Shares { usual: USUAL_SHARE * cores, most: BUDGET_SHARE * budget * cores }
}

impl TracedProcess {
    pub(super) fn open(tick: Arc<LastTick>, desk: &Desk) -> Option<Self> {
        let process = Process::open(Pid(tick.trace.pid)).ok()?;
        let pace = Pace::new(shares(Budget::FOR_SELECTORS, 1.0), RHYTHM, Instant::now());
        let watch = desk.watch(&process, &Cgroup::of(&process), tick.trace.pod.clone());
        Some(Self {
            footprint: Footprint::open(&process).ok()?,
            bytes: 0,
            process,
            tick,
            has_news: true,
            at_census: 0,
            watch,
            pace,
            last: None,
            tried_at: None,
        })
    }

    pub(super) fn update(&mut self, tick: Arc<LastTick>, desk: &Desk) {
        let LastTick { trace, levels } = &*tick;
        // A new limit is the sign that the process has been moved to another cgroup.
        if trace.pod != self.tick.trace.pod || levels.limit_bytes != self.tick.levels.limit_bytes {
            self.watch = desk.watch(&self.process, &Cgroup::of(&self.process), trace.pod.clone());
        }
        self.has_news |= !Arc::ptr_eq(&tick, &self.tick);
        self.tick = tick;
    }

    pub(super) fn pid(&self) -> Pid {
        self.process.pid()
    }

    pub(super) fn cgroup(&self) -> Option<&MemoryCgroup> {
        self.watch.as_ref().map(Watch::cgroup)
    }

    /// Looks at the process's footprint, and says which survey is due.
    pub(super) fn due(&mut self, now: Instant) -> Option<Depth> {
        // A trace may doze while its process fills a file in memory, which only the footprint shows.
        (std::mem::take(&mut self.has_news) || self.pace.interval() < BRISK).then_some(())?;
        // The footprint cannot be read through a thread that has exited.
        self.bytes = self.footprint.read(&self.process).unwrap_or(self.tick.levels.held_bytes());
        let has_grown = exceed(self.bytes, self.at_census);
        self.pace.due(self.bytes, if has_grown { Interest::Keen } else { Interest::Routine }, now)
    }

    pub(super) fn tried_at(&self) -> Option<Instant> {
        self.tried_at
    }

    /// The last survey, and how the process's anonymous memory has changed since.
    pub(super) fn inventory(&self) -> Option<(&Inventory, i64)> {
        let last = self.last.as_ref()?;
        Some((
            &last.inventory,
            anonymous_bytes(&self.process)? as i64 - last.anonymous_bytes as i64,
        ))
    }

    pub(super) fn survey(&mut self, depth: Depth, outlines: &mut Outlines, desk: &Desk) {
        self.tried_at = Some(Instant::now());
        // A trace that still answers also proves that the ID had not gone to a stranger when it was opened.
        let Some(facts) = desk.ask_trace(self.tick.trace.id) else { return };
        let (began, at_ms) = (thread_cpu_time(), time::now());
        // The thread through which the process was read may have exited.
        let _ = self.process.choose_thread(&Default::default());
        let anonymous_bytes = anonymous_bytes(&self.process).unwrap_or(0);
        let traced_bytes = Some(self.tick.levels.heap_bytes);
        let request = Request { depth, mappings: &facts.mappings, traced_bytes, frames: None };
        let inventory = process::survey(&self.process, request, outlines).ok();
        let survey = inventory.as_ref().map(|it| of_process(it, self.cgroup(), at_ms));
        let held_bytes = survey.as_ref().map_or(0, |survey| survey.root.held_bytes());
        let has_changed = self.last.as_ref().is_none_or(|last| differ(held_bytes, last.held_bytes));
        self.last = inventory.map(|inventory| Last { inventory, anonymous_bytes, held_bytes });
        let cost = thread_cpu_time() - began;
        if depth == Depth::Census {
            self.at_census = self.bytes;
        }
        self.pace.set_shares(shares(facts.budget, facts.cores));
        self.pace.note(depth, cost, self.bytes, has_changed, Instant::now());
        if survey.is_some() {
            let subject = Subject {
                cgroup: self.cgroup().map(MemoryCgroup::path),
                ..Subject::of_trace(&self.tick.trace)
            };
            desk.hand_in(SurveyUpdate { subject, survey }, cost);
        }
    }
}
