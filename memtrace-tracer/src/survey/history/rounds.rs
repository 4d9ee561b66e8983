//! The surveyor's loop: in each round it looks at every subject, and surveys those that are due.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use memtrace_profile::time;
use memtrace_profile::trace::TraceId;

use super::cgroup::{Need, WatchedCgroup};
use super::handle::{Desk, Watcher};
use super::process::TracedProcess;
use crate::survey::images::Outlines;
use crate::survey::process::Depth;
use crate::target::MemoryCgroup;
use crate::target::thread_cpu_time;

/// A round follows each tick. It also comes after this pause, or after the shorter one while a cgroup
/// races toward its limit.
const PAUSE: Duration = Duration::from_millis(1200);
const SHORT_PAUSE: Duration = Duration::from_millis(200);
/// In one round, no survey of a process begins after this long.
const PROCESSES_TURN: Duration = Duration::from_millis(700);
/// All surveys together take at most this share of one core, however many subjects there are.
const SHARE: f64 = 0.1;
/// A process is not surveyed before it has been traced for this long, since most end sooner.
const MIN_AGE_MS: u64 = 300;

#[derive(Default)]
pub(super) struct Rounds {
    processes: BTreeMap<TraceId, TracedProcess>,
    cgroups: HashMap<MemoryCgroup, WatchedCgroup>,
    outlines: Outlines,
    count: usize,
    /// The CPU time that has been spent beyond [`SHARE`], and when that was worked out.
    debt: Option<(f64, Instant)>,
}

impl Rounds {
    /// Runs one round, and returns how long to wait before the next.
    pub(super) fn run(&mut self, desk: &Desk) -> Duration {
        let (began, now) = (thread_cpu_time(), Instant::now());
        let debt =
            self.debt.map_or(0.0, |(debt, at)| (debt - (now - at).as_secs_f64() * SHARE).max(0.0));
        self.count += 1;
        self.follow_traces(desk);
        // A round may run up one second of debt. Past that, only the cgroups are looked after.
        if debt < 1.0 {
            self.survey_processes(now, desk);
        }
        let watchers = desk.watchers();
        let unwatched = self.cgroups.extract_if(|cgroup, _| !watchers.contains_key(cgroup));
        unwatched.for_each(|(_, mut watched)| watched.end(desk));
        watchers.into_iter().for_each(|(cgroup, watchers)| self.tend(cgroup, &watchers, desk));
        self.debt = Some((debt + (thread_cpu_time() - began).as_secs_f64(), now));
        if self.cgroups.values().any(WatchedCgroup::is_racing) { SHORT_PAUSE } else { PAUSE }
    }

    /// Surveys those that are due, longest waiting first, until it is time to look at the cgroups again.
    fn survey_processes(&mut self, now: Instant, desk: &Desk) {
        let mut due: Vec<_> =
            self.processes.values_mut().filter_map(|it| Some((it.due(now)?, it))).collect();
        due.sort_by_key(|(_, traced)| traced.tried_at());
        for (depth, traced) in due.into_iter().take_while(|_| now.elapsed() < PROCESSES_TURN) {
            traced.survey(depth, &mut self.outlines, desk);
        }
    }

    fn follow_traces(&mut self, desk: &Desk) {
        let traces = desk.traces();
        self.processes.retain(|id, _| traces.contains_key(id));
        for (id, tick) in traces {
            match self.processes.get_mut(&id) {
                Some(traced) => traced.update(tick, desk),
                None if time::now() < tick.trace.started_ms + MIN_AGE_MS => {}
                None => self.processes.extend(TracedProcess::open(tick, desk).map(|it| (id, it))),
            }
        }
    }

    fn tend(&mut self, cgroup: MemoryCgroup, watchers: &[Arc<Watcher>], desk: &Desk) {
        let now = Instant::now();
        let new = || WatchedCgroup::new(watchers[0].unit.clone(), now);
        let company = self.cgroups.len();
        let watched = self.cgroups.entry(cgroup.clone()).or_insert_with(new);
        watched.set_company(company, self.count);
        let need = watched.look(desk, now);
        if need == Need::Nothing {
            return;
        }
        let members = watched.members();
        let is_theirs = watched.is_theirs(&members, watchers);
        let is_inside = |traced: &TracedProcess| traced.cgroup() == Some(&cgroup);
        if need == Need::Census {
            // The kill may come before the census ends, so the cgroup's own parts are saved first.
            if is_theirs {
                watched.survey(&members, &[], watchers, desk);
            }
            let inside = self.processes.values_mut().filter(|traced| is_inside(traced));
            inside.for_each(|traced| traced.survey(Depth::Census, &mut self.outlines, desk));
            watched.note_census(now.elapsed());
        }
        let traced: Vec<&TracedProcess> =
            self.processes.values().filter(|it| is_inside(it)).collect();
        match is_theirs {
            true => watched.survey(&members, &traced, watchers, desk),
            false => watched.pass_over(now),
        }
    }
}
