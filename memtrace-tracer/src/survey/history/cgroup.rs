//! One watched cgroup, from one survey to the next.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use memtrace_profile::record::SurveyUpdate;
use memtrace_profile::survey::Subject;
use memtrace_profile::time;
use memtrace_profile::trace::{End, EndReason};

use super::handle::{Desk, Watcher};
use super::pace::{Alarm, Interest, Pace, Rhythm, Shares, differ, exceed};
use super::process::TracedProcess;
use crate::model::Pid;
use crate::survey::group::Group;
use crate::survey::process::Depth;
use crate::survey::unit::Unit;
use crate::target::thread_cpu_time;
use crate::target::{CgroupGauge, Charge, Process};

/// A cgroup has only outlines, which get half of a share. The usual share is divided among all cgroups.
const SHARES: Shares = Shares { usual: 0.0016, most: 0.004 };
const RHYTHM: Rhythm = Rhythm {
    // A young cgroup is surveyed often even if it is still, since a verdict on it takes several surveys.
    when_still: |age| (age / 12).min(Duration::from_secs(30)),
    after_change: |_| Duration::ZERO,
    patience: |interest, _| match interest {
        Interest::Keen => Duration::ZERO,
        Interest::Routine => Duration::from_secs(60),
    },
};
/// A cgroup that has come this much closer to its limit is surveyed at once, for the sake of a post-mortem.
const STEP_OF_LIMIT: u64 = 20;
/// A survey takes several times as long on cold caches. So in a crowd, the routine ones are taken together, in
/// *roll calls* that lie up to this many rounds apart.
const MAX_ROUNDS_APART: usize = 16;

/// After a kill the cgroup is not surveyed for this long, so that its remains do not pass for what was killed.
const AFTERMATH: Duration = Duration::from_secs(5);

pub(super) struct WatchedCgroup {
    unit: Unit,
    /// This is `None` until a survey has been handed in.
    subject: Option<Subject>,
    pace: Pace,
    is_roll_call: bool,
    alarm: Alarm,
    gauge: Option<CgroupGauge>,
    /// The highest total at which the charge was read, and the most that a survey has found unreclaimable.
    peak_total: u64,
    peak_surveyed: u64,
    /// The total at the last look at which it had changed.
    total: u64,
    /// The charge as it was last read, and at the last survey.
    charge: Charge,
    surveyed: Charge,
    /// Whether the last look has read the charge, so that a survey need not read it again.
    is_charge_fresh: bool,
    /// The OOM kills so far, in it and in the cgroup above.
    oom_kills: [Option<u64>; 2],
    incarnation: Option<u64>,
    killed_at: Option<Instant>,
}

/// What a look at a cgroup's charge calls for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Need {
    Nothing,
    Survey,
    /// It has just come near its limit, so its processes get a census too.
    Census,
}

impl WatchedCgroup {
    pub(super) fn new(unit: Unit, now: Instant) -> Self {
        let oom_kills = [unit.cgroup.oom_kills(), unit.cgroup.oom_kills_above()];
        let (alarm, charge, surveyed) = Default::default();
        Self {
            incarnation: unit.cgroup.incarnation(),
            killed_at: None,
            unit,
            subject: None,
            pace: Pace::new(SHARES, RHYTHM, now),
            is_roll_call: true,
            gauge: None,
            peak_total: 0,
            peak_surveyed: 0,
            total: 0,
            alarm,
            charge,
            surveyed,
            is_charge_fresh: false,
            oom_kills,
        }
    }

    /// Notes how many cgroups are being watched, in the round with this number.
    pub(super) fn set_company(&mut self, count: usize, round: usize) {
        self.pace.set_shares(Shares { usual: SHARES.usual / count.max(1) as f64, ..SHARES });
        self.is_roll_call = round.is_multiple_of((count / 6).clamp(1, MAX_ROUNDS_APART));
    }

    fn is_over_half(&self) -> bool {
        self.charge.usage().fullness().is_some_and(|it| it > 0.5)
    }

    /// Whether it could reach its limit within a second or so.
    pub(super) fn is_racing(&self) -> bool {
        self.subject.is_some() && self.is_over_half() && !self.pace.is_calm()
    }

    pub(super) fn note_census(&mut self, cost: Duration) {
        self.alarm.note(cost, Instant::now());
    }

    /// Reads the total, and the rest of the charge if that may hold news. Fails if the cgroup has gone.
    fn follow_charge(&mut self, desk: &Desk, now: Instant) -> io::Result<()> {
        let known = self.gauge.take().and_then(|gauge| Some((gauge.total().ok()?, gauge)));
        let is_new = known.is_none();
        let (total, gauge) = match known {
            Some(known) => known,
            None => (self.unit.cgroup.total()?, self.unit.cgroup.gauge()?),
        };
        let has_changed = differ(total, self.total);
        let has_kills = has_changed && gauge.oom_kills().ok() != self.oom_kills[0];
        // At the limit the total stands still, while the page cache gives way to what cannot be reclaimed.
        let is_full = self.charge.limit.is_some_and(|limit| total >= limit - limit / STEP_OF_LIMIT);
        let could_be_in_danger = self.is_over_half() && self.charge.neighbours > 0
            || has_changed && self.charge.limit.is_some_and(|it| total.max(self.total) > it / 2);
        (self.gauge, self.total) = (Some(gauge), if has_changed { total } else { self.total });
        let may_be_due = exceed(total, self.peak_total)
            || self.is_roll_call
                && has_changed
                && self.pace.affords_outline(Interest::Routine, now);
        self.is_charge_fresh = is_new || has_kills || is_full || could_be_in_danger || may_be_due;
        if self.is_charge_fresh {
            self.charge = self.unit.cgroup.charge()?;
            self.peak_total = self.peak_total.max(total);
            self.check_for_kills(desk);
        }
        Ok(())
    }

    /// Looks at the charge, and says what else is due.
    pub(super) fn look(&mut self, desk: &Desk, now: Instant) -> Need {
        if self.follow_charge(desk, now).is_err() {
            self.end(desk);
            return Need::Nothing;
        }
        let (bytes, before) =
            (self.charge.usage().unreclaimable_bytes, self.surveyed.usage().unreclaimable_bytes);
        let fullness = self.charge.usage().fullness().unwrap_or(0.0);
        let is_notable = self.is_over_half() || exceed(bytes, self.peak_surveyed);
        let interest = if is_notable { Interest::Keen } else { Interest::Routine };
        match self.charge.limit {
            _ if self.killed_at.is_some_and(|it| now < it + AFTERMATH) => Need::Nothing,
            Some(_) if self.alarm.rings(fullness, now) => Need::Census,
            Some(limit) if bytes >= before + limit / STEP_OF_LIMIT && fullness > 0.5 => {
                Need::Survey
            }
            _ if !is_notable && !self.is_roll_call => Need::Nothing,
            _ if self.pace.is_outline_due(bytes, interest, now) => Need::Survey,
            _ => Need::Nothing,
        }
    }

    /// Whether the cgroup's figures are those of the watched processes, and not of strangers or of memtrace.
    pub(super) fn is_theirs(&self, members: &[Pid], watchers: &[Arc<Watcher>]) -> bool {
        let is_watched = |pid: &Pid| watchers.iter().any(|watcher| watcher.pid == *pid);
        !members.is_empty()
            && !members.contains(&Pid::own())
            && (self.subject.is_some()
                || self.unit.is_dedicated()
                || members.iter().all(is_watched))
    }

    pub(super) fn members(&self) -> Vec<Pid> {
        self.unit.cgroup.members()
    }

    /// Notes that the cgroup was due, and is not to be surveyed.
    pub(super) fn pass_over(&mut self, now: Instant) {
        self.surveyed = self.charge.clone();
        self.peak_surveyed = self.peak_surveyed.max(self.charge.usage().unreclaimable_bytes);
        self.pace.note(
            Depth::Outline,
            Duration::from_millis(10),
            self.charge.usage().unreclaimable_bytes,
            false,
            now,
        );
    }

    pub(super) fn survey(
        &mut self,
        members: &[Pid],
        traced: &[&TracedProcess],
        watchers: &[Arc<Watcher>],
        desk: &Desk,
    ) {
        let began = thread_cpu_time();
        let fresh = std::mem::take(&mut self.is_charge_fresh).then(|| self.charge.clone());
        let Some(charge) = fresh.or_else(|| self.unit.cgroup.charge().ok()) else { return };
        let (mut group, mut oldest) = (Group::new(charge.clone()), None::<Process>);
        for process in members.iter().filter_map(|&pid| Process::open(pid).ok()) {
            match traced.iter().find(|it| it.pid() == process.pid()).and_then(|it| it.inventory()) {
                Some((inventory, change)) => group.add_surveyed(inventory, change),
                None => group.add_measured(&process),
            }
            oldest = oldest.into_iter().chain([process]).max_by_key(Process::age);
        }
        oldest.inspect(|oldest| group.search_mounts(oldest, &self.unit));
        // A survey that met a kill shows the cgroup half emptied, and the one before it is the last word.
        if self.check_for_kills(desk) || self.killed_at.is_some_and(|it| it.elapsed() < AFTERMATH) {
            return;
        }
        watchers
            .iter()
            .for_each(|watcher| watcher.beside_bytes.store(charge.beside_processes(), SeqCst));
        self.unit.pod =
            watchers.iter().find_map(|watcher| watcher.unit.pod.clone()).or(self.unit.pod.take());
        let named = self.unit.subject();
        let subject =
            Subject { started_ms: self.subject.as_ref().unwrap_or(&named).started_ms, ..named };
        let survey = Some(group.finish(&subject.name));
        let bytes = charge.usage().unreclaimable_bytes;
        let has_changed = differ(bytes, self.surveyed.usage().unreclaimable_bytes);
        self.pace.note(
            Depth::Outline,
            thread_cpu_time() - began,
            bytes,
            has_changed,
            Instant::now(),
        );
        self.peak_surveyed = self.peak_surveyed.max(bytes);
        (self.charge, self.surveyed, self.subject) =
            (charge.clone(), charge, Some(subject.clone()));
        desk.hand_in(SurveyUpdate { subject, survey }, Duration::ZERO);
    }

    /// Ends the subject if the OOM killer has struck, so that `--previous` finds the time before that.
    fn check_for_kills(&mut self, desk: &Desk) -> bool {
        // The second count stands in for the first once the cgroup has gone.
        let counts = [self.unit.cgroup.oom_kills(), self.unit.cgroup.oom_kills_above()];
        let incarnation = self.unit.cgroup.incarnation();
        // systemd removes a service's cgroup at a restart, and makes another with the same name.
        let has_gone = std::mem::replace(&mut self.incarnation, incarnation) != incarnation;
        let counted = usize::from(has_gone);
        let has_struck =
            self.oom_kills[counted].is_some() && counts[counted] > self.oom_kills[counted];
        self.oom_kills = counts;
        if has_struck {
            self.killed_at = Some(Instant::now());
            self.close(EndReason::OomKilled, desk);
        } else if has_gone {
            self.close(EndReason::Lost, desk);
        }
        has_struck
    }

    /// Ends the subject, since the cgroup has gone or nobody watches it any more.
    pub(super) fn end(&mut self, desk: &Desk) {
        self.check_for_kills(desk);
        self.close(
            if self.members().is_empty() { EndReason::Lost } else { EndReason::Detached },
            desk,
        );
    }

    fn close(&mut self, reason: EndReason, desk: &Desk) {
        (self.peak_total, self.peak_surveyed) = (0, 0);
        if let Some(subject) = self.subject.take() {
            let subject = Subject { end: Some(End { at_ms: time::now(), reason }), ..subject };
            desk.hand_in(SurveyUpdate { subject, survey: None }, Duration::ZERO);
        }
    }
}
