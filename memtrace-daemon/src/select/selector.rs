//! Keeps the tracer's processes in step with the rules. An idle process costs one short read now and
//! then, and one that lives less than half a second is never looked at.

use std::collections::{HashMap, VecDeque};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use memtrace_tracer::{News, Pid, Policy, Process, Remote};

use super::meter::Meter;
use super::rules::{Identity, Rules, Wish};

const ROUND: Duration = Duration::from_millis(170);
const MIN_AGE: Duration = Duration::from_millis(500);
/// In rounds: how often memory is read, and how often all else is checked.
const READ_EVERY: u32 = 18;
const READ_MOVING_EVERY: u32 = 3;
const CHECK_EVERY: u32 = 180;
/// How long a container's processes wait for their pod's annotations.
const POD_PATIENCE: Duration = Duration::from_secs(10);

struct Candidate {
    process: Process,
    identity: Identity,
    /// By `--pid`, or the descendant of one that was.
    is_named: bool,
    seen: Instant,
    wish: Wish,
    meter: Option<Meter>,
    /// What the tracer was last asked for, and whether it refused.
    asked: Option<(Policy, bool)>,
}

struct Selector {
    rules: Rules,
    tracer: Remote,
    candidates: HashMap<Pid, Candidate>,
    young: VecDeque<(Instant, Pid)>,
}

/// `named` are the processes of `--pid` that wait until they grow.
pub(crate) fn start(
    rules: Rules,
    named: Vec<Process>,
    mut news: News,
    tracer: Remote,
) -> Result<()> {
    let present = Pid::all()?;
    let mut selector =
        Selector { rules, tracer, candidates: HashMap::new(), young: VecDeque::new() };
    thread::Builder::new().name("selector".into()).spawn(move || {
        named.into_iter().for_each(|process| selector.admit(process, true));
        present.into_iter().for_each(|pid| selector.look_at(pid));
        tracing::info!("watching for processes to trace");
        for round in (0..CHECK_EVERY * READ_EVERY).cycle() {
            thread::sleep(ROUND);
            let pids =
                news.take().unwrap_or_else(|| Pid::all().unwrap_or_default().into_iter().collect());
            selector.young.extend(pids.into_iter().map(|pid| (Instant::now(), pid)));
            selector.round(round + 1);
        }
    })?;
    Ok(())
}

impl Selector {
    fn round(&mut self, round: u32) {
        let mut due = Vec::new();
        while let Some((_, pid)) = self.young.pop_front_if(|(at, _)| at.elapsed() >= MIN_AGE) {
            due.push(pid);
        }
        due.sort_unstable();
        due.dedup();
        due.into_iter().for_each(|pid| self.look_at(pid));
        if round.is_multiple_of(CHECK_EVERY) {
            self.check();
        }
        let have_pods_changed = self.rules.pods.as_ref().is_some_and(|pods| pods.take_change());
        let now = Instant::now();
        self.candidates.retain(|pid, candidate| {
            if have_pods_changed || candidate.wish == Wish::Unsure {
                candidate.judge(&self.rules);
            }
            if let Some(meter) = &mut candidate.meter {
                let every =
                    if meter.growth.has_moved_lately(now) { READ_MOVING_EVERY } else { READ_EVERY };
                if (round + pid.0).is_multiple_of(every)
                    && !meter.read(now, &candidate.process, &candidate.identity)
                    && candidate.process.has_exited()
                {
                    return false;
                }
            }
            candidate.act(&self.tracer);
            true
        });
        if self.rules.has_only_pids()
            && !self.candidates.values().any(|candidate| candidate.is_named)
        {
            self.tracer.stop();
        }
    }

    /// Forgets the dead, and looks again at limits. It also asks again for what the tracer refused.
    fn check(&mut self) {
        let present = Pid::all().unwrap_or_default();
        self.candidates.retain(|pid, _| present.contains(pid));
        for Candidate { process, identity, meter, asked, .. } in self.candidates.values_mut() {
            if let Some(meter) = meter {
                meter.check_limit(process, identity);
            }
            if let Some((policy, is_refused @ true)) = asked {
                *is_refused = trace(&self.tracer, process, policy).is_err();
            }
        }
    }

    fn look_at(&mut self, pid: Pid) {
        let old = self.candidates.remove(&pid).filter(|old| !old.process.has_exited());
        match old {
            Some(mut candidate) => {
                candidate.identity = Identity::of(&candidate.process);
                // Its cgroup may have changed, and after an exec its trace has ended.
                if let Some(meter) = &mut candidate.meter {
                    meter.check_limit(&candidate.process, &candidate.identity);
                }
                candidate.judge(&self.rules);
                if candidate.wanted().is_some() {
                    candidate.asked = None;
                }
                candidate.act(&self.tracer);
                self.candidates.insert(pid, candidate);
            }
            None => {
                let Some(process) = Process::open(pid).ok().filter(|_| pid != Pid::own()) else {
                    return;
                };
                let is_named = self.rules.takes_children()
                    && process
                        .parent()
                        .and_then(|parent| self.candidates.get(&parent))
                        .is_some_and(|parent| parent.is_named);
                if is_named || !self.rules.has_only_pids() {
                    self.admit(process, is_named);
                }
            }
        }
    }

    fn admit(&mut self, process: Process, is_named: bool) {
        let (identity, seen) = (Identity::of(&process), Instant::now());
        let mut candidate = Candidate {
            process,
            identity,
            is_named,
            seen,
            wish: Wish::Never,
            meter: None,
            asked: None,
        };
        candidate.judge(&self.rules);
        candidate.act(&self.tracer);
        self.candidates.insert(candidate.process.pid(), candidate);
    }
}

fn trace(tracer: &Remote, process: &Process, policy: &Policy) -> Result<()> {
    let again = Process::open(process.pid())?;
    // Its ID may have gone to a stranger.
    if process.has_exited() { Ok(()) } else { tracer.trace(again, policy.clone()) }
}

impl Candidate {
    fn judge(&mut self, rules: &Rules) {
        self.wish =
            rules.wish(&mut self.identity, self.is_named, self.seen.elapsed() < POD_PATIENCE);
        match self.wish {
            Wish::Never | Wish::Always(_) => self.meter = None,
            _ if self.meter.is_none() => self.meter = Meter::new(&self.process, &self.identity),
            _ => {}
        }
    }

    fn wanted(&self) -> Option<&Policy> {
        match (&self.wish, &self.meter) {
            (Wish::Always(policy), _) => Some(policy),
            (Wish::WhenGrowing(policy), Some(meter))
                if meter.growth.is_growing() || meter.is_near_limit =>
            {
                Some(policy)
            }
            _ => None,
        }
    }

    fn act(&mut self, tracer: &Remote) {
        if self.wanted() == self.asked.as_ref().map(|(policy, _)| policy) {
            return;
        }
        self.asked = match self.wanted() {
            Some(policy) => {
                let outcome = trace(tracer, &self.process, policy);
                if let Err(error) = &outcome
                    && Process::open(self.process.pid()).is_ok()
                {
                    tracing::warn!("{error:#}");
                }
                Some((policy.clone(), outcome.is_err()))
            }
            None => {
                if !self.process.has_exited() {
                    tracer.release(self.process.pid(), true);
                }
                None
            }
        };
    }
}
