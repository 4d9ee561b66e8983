//! Keeps the tracer's processes in step with the rules. An idle process costs one short read now and
//! then, and one that lives less than half a second is never looked at.

use std::collections::{HashMap, VecDeque};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use memtrace_tracer::{Limit, News, Pid, Policy, Process, Remote, Resident};

use super::growth::Growth;
use super::rules::{Identity, Rules, Wish};

const ROUND: Duration = Duration::from_millis(170);
const MIN_AGE: Duration = Duration::from_millis(500);
/// In rounds: how often memory is read, and all of `/proc` in case some news was lost.
const READ_EVERY: u32 = 18;
const READ_MOVING_EVERY: u32 = 3;
const SCAN_EVERY: u32 = 180;
/// How long a container's processes wait for their pod's annotations.
const POD_PATIENCE: Duration = Duration::from_secs(10);
const NEAR_LIMIT: f64 = 0.8;

struct Candidate {
    process: Process,
    identity: Identity,
    /// By `--pid`.
    is_named: bool,
    seen: Instant,
    wish: Wish,
    meter: Option<Meter>,
    /// What the tracer was last asked for, and whether it refused.
    asked: Option<(Policy, bool)>,
}

struct Meter {
    resident: Resident,
    limit: Limit,
    growth: Growth,
    is_near_limit: bool,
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
        for round in (0..SCAN_EVERY * READ_EVERY).cycle() {
            thread::sleep(ROUND);
            selector.young.extend(news.take().into_iter().map(|pid| (Instant::now(), pid)));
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
        if round.is_multiple_of(SCAN_EVERY) {
            self.scan();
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
                    && !meter.read(now)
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

    /// Forgets the dead, finds any that the news missed, and tries again those that were refused.
    fn scan(&mut self) {
        let present = Pid::all().unwrap_or_default();
        self.candidates.retain(|pid, _| present.contains(pid));
        self.young.extend(
            present
                .into_iter()
                .filter(|pid| !self.candidates.contains_key(pid))
                .map(|pid| (Instant::now(), pid)),
        );
        for candidate in self.candidates.values_mut() {
            if let Some((policy, is_refused @ true)) = &mut candidate.asked {
                *is_refused = trace(&self.tracer, &candidate.process, policy).is_err();
            }
        }
    }

    fn look_at(&mut self, pid: Pid) {
        let old = self.candidates.remove(&pid).filter(|old| !old.process.has_exited());
        match old {
            Some(mut candidate) => {
                candidate.identity = Identity::of(&candidate.process);
                // Its cgroup may have changed, and after an exec its trace has ended.
                candidate.meter.iter_mut().for_each(|meter| {
                    meter.limit = candidate.identity.cgroup.limit(&candidate.process)
                });
                candidate.judge(&self.rules);
                if candidate.wanted().is_some() {
                    candidate.asked = None;
                }
                candidate.act(&self.tracer);
                self.candidates.insert(pid, candidate);
            }
            None if pid == Pid::own() || self.rules.has_only_pids() => {}
            None => Process::open(pid).into_iter().for_each(|process| self.admit(process, false)),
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
        self.wish = rules.wish(&self.identity, self.is_named, self.seen.elapsed() < POD_PATIENCE);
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
                    tracer.release(self.process.pid(), !self.is_named);
                }
                None
            }
        };
    }
}

impl Meter {
    fn new(process: &Process, identity: &Identity) -> Option<Self> {
        let (resident, limit) = (Resident::open(process).ok()?, identity.cgroup.limit(process));
        let (all, anonymous) = resident.read()?;
        let is_near_limit = is_near(all, &limit);
        Some(Self {
            resident,
            limit,
            growth: Growth::new(anonymous, Instant::now()),
            is_near_limit,
        })
    }

    /// Returns false if there is nothing to read.
    fn read(&mut self, now: Instant) -> bool {
        let Some((all, anonymous)) = self.resident.read() else { return false };
        if self.growth.observe(anonymous, now) || self.is_near_limit {
            // Once near, it must fall well back, or it would be let go and taken again and again.
            self.is_near_limit =
                is_near(if self.is_near_limit { all + all / 8 } else { all }, &self.limit);
        }
        true
    }
}

fn is_near(resident: u64, limit: &Limit) -> bool {
    limit.bytes().is_some_and(|limit| resident as f64 >= NEAR_LIMIT * limit as f64)
}
