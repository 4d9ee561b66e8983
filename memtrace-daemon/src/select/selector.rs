//! Keeps the tracer's processes in step with the rules. An idle process costs one short read now and
//! then, and one that lives less than half a second is never looked at.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::io;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use memtrace_tracer::{
    Pid, Policy, Process, ProcessEvents, ReleaseScope, Surveyor, TracerHandle, Watch, all_processes,
};

use super::meter::Meter;
use super::rules::{Identity, Rules, Verdict};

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
    /// Whether `--pid` named this process or one of its ancestors.
    is_named: bool,
    seen: Instant,
    verdict: Verdict,
    meter: Option<Meter>,
    /// Has the cgroup of a process that waits to be traced surveyed meanwhile.
    watch: Option<Watch>,
    request: Request,
}

/// What the tracer was last asked to do about a candidate, and how it answered.
enum Request {
    /// The tracer has not been asked to trace the process, or has since been told to let it go.
    None,
    Granted(Policy),
    /// The tracer could not trace the process. Each check asks it again.
    Refused(Policy),
}

impl Request {
    fn policy(&self) -> Option<&Policy> {
        match self {
            Self::None => None,
            Self::Granted(policy) | Self::Refused(policy) => Some(policy),
        }
    }
}

struct Selector {
    rules: Rules,
    tracer: TracerHandle,
    surveyor: Surveyor,
    candidates: HashMap<Pid, Candidate>,
    young: VecDeque<(Instant, Pid)>,
}

/// `named` are the processes of `--pid` that wait until they grow.
pub(crate) fn start(
    rules: Rules,
    named: Vec<Process>,
    mut events: ProcessEvents,
    tracer: TracerHandle,
    surveyor: Surveyor,
) -> Result<()> {
    let present = all_processes()?;
    let mut selector =
        Selector { rules, tracer, surveyor, candidates: HashMap::new(), young: VecDeque::new() };
    thread::Builder::new().name("selector".into()).spawn(move || {
        named.into_iter().for_each(|process| selector.admit(process, true));
        present.into_iter().for_each(|pid| selector.look_at(pid));
        tracing::info!("watching for processes to trace");
        let mut needs_scan = false;
        for round in (0..CHECK_EVERY * READ_EVERY).cycle() {
            thread::sleep(ROUND);
            let pids = arrivals(events.take(), &mut needs_scan, all_processes);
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
            if have_pods_changed || candidate.verdict == Verdict::Unsure {
                candidate.judge(&self.rules, &self.surveyor);
            }
            if let Some(meter) = &mut candidate.meter {
                let every =
                    if meter.growth.has_moved_lately(now) { READ_MOVING_EVERY } else { READ_EVERY };
                if (round + pid.0).is_multiple_of(every)
                    && !meter.read(
                        now,
                        &candidate.process,
                        &candidate.identity,
                        candidate.watch.as_ref(),
                    )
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
        forget_ended(&mut self.candidates, all_processes());
        for Candidate { process, identity, meter, request, .. } in self.candidates.values_mut() {
            if let Some(meter) = meter {
                meter.check_limit(process, identity);
            }
            if let Request::Refused(policy) = request
                && self.tracer.trace(process, policy.clone()).is_ok()
            {
                *request = Request::Granted(policy.clone());
            }
        }
    }

    fn look_at(&mut self, pid: Pid) {
        let old = self.candidates.remove(&pid).filter(|old| !old.process.has_exited());
        match old {
            Some(mut candidate) => {
                candidate.identity = Identity::of(&candidate.process);
                // Its cgroup may have changed, and after an exec its trace has ended.
                candidate.watch = None;
                if let Some(meter) = &mut candidate.meter {
                    meter.check_limit(&candidate.process, &candidate.identity);
                }
                candidate.judge(&self.rules, &self.surveyor);
                if candidate.wanted().is_some() {
                    candidate.request = Request::None;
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
            verdict: Verdict::Never,
            meter: None,
            watch: None,
            request: Request::None,
        };
        candidate.judge(&self.rules, &self.surveyor);
        candidate.act(&self.tracer);
        self.candidates.insert(candidate.process.pid(), candidate);
    }
}

/// Drops the candidates that a listing of `/proc` no longer has. A listing that failed, as it does when
/// the daemon is out of descriptors, says nothing about who has ended.
fn forget_ended<T>(candidates: &mut HashMap<Pid, T>, listing: io::Result<BTreeSet<Pid>>) {
    match listing {
        Ok(present) => candidates.retain(|pid, _| present.contains(pid)),
        Err(error) => tracing::warn!(
            "cannot list the processes in /proc: {error}. The next check tries again"
        ),
    }
}

/// The processes to look at in this round. `news` is `None` if the kernel had to drop some of it, and
/// then every process is looked at. `needs_scan` stays set until a listing of them has succeeded.
fn arrivals(
    news: Option<Vec<Pid>>,
    needs_scan: &mut bool,
    list: impl FnOnce() -> io::Result<BTreeSet<Pid>>,
) -> Vec<Pid> {
    *needs_scan |= news.is_none();
    if *needs_scan && let Ok(present) = list() {
        *needs_scan = false;
        return present.into_iter().collect();
    }
    news.unwrap_or_default()
}

impl Candidate {
    fn judge(&mut self, rules: &Rules, surveyor: &Surveyor) {
        self.verdict =
            rules.verdict(&mut self.identity, self.is_named, self.seen.elapsed() < POD_PATIENCE);
        match self.verdict {
            Verdict::Never | Verdict::Always(_) => self.meter = None,
            Verdict::Unsure | Verdict::WhenGrowing(_) => {
                self.meter =
                    self.meter.take().or_else(|| Meter::new(&self.process, &self.identity));
            }
        }
        self.watch = match (&self.verdict, self.watch.take()) {
            (Verdict::WhenGrowing(policy), Some(watch)) if watch.pod() == policy.pod.as_ref() => {
                Some(watch)
            }
            (Verdict::WhenGrowing(policy), _) => {
                surveyor.watch(&self.process, &self.identity.cgroup, policy.pod.clone())
            }
            // The surveyor learns of a traced process by itself.
            (Verdict::Never | Verdict::Unsure | Verdict::Always(_), _) => None,
        };
    }

    fn wanted(&self) -> Option<&Policy> {
        match (&self.verdict, &self.meter) {
            (Verdict::Always(policy), _) => Some(policy),
            (Verdict::WhenGrowing(policy), Some(meter))
                if meter.growth.is_growing() || meter.is_near_limit =>
            {
                Some(policy)
            }
            _ => None,
        }
    }

    fn act(&mut self, tracer: &TracerHandle) {
        if self.wanted() == self.request.policy() {
            return;
        }
        self.request = match self.wanted() {
            Some(policy) => {
                let outcome = tracer.trace(&self.process, policy.clone());
                if let Err(error) = &outcome
                    && !error.is_gone()
                {
                    tracing::warn!("{error}");
                }
                match outcome {
                    Ok(()) => Request::Granted(policy.clone()),
                    Err(_) => Request::Refused(policy.clone()),
                }
            }
            None => {
                if !self.process.has_exited() {
                    tracer.release(self.process.pid(), ReleaseScope::OnlySelected);
                }
                Request::None
            }
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn failed_listing() -> io::Result<BTreeSet<Pid>> {
        Err(io::Error::other("too many open files"))
    }

    #[test]
    fn a_failed_listing_forgets_no_candidate() {
        let mut candidates = HashMap::from([(Pid(1), ()), (Pid(2), ())]);
        forget_ended(&mut candidates, failed_listing());
        assert_eq!(candidates.len(), 2);
        forget_ended(&mut candidates, Ok([Pid(2), Pid(3)].into()));
        assert_eq!(candidates, HashMap::from([(Pid(2), ())]));
    }

    #[test]
    fn the_scan_that_makes_up_for_lost_news_is_tried_until_it_succeeds() {
        let (mut needs_scan, listing) = (false, || Ok([Pid(1), Pid(2)].into()));
        assert_eq!(arrivals(None, &mut needs_scan, failed_listing), []);
        assert_eq!(arrivals(Some(vec![Pid(2)]), &mut needs_scan, failed_listing), [Pid(2)]);
        assert_eq!(arrivals(Some(Vec::new()), &mut needs_scan, listing), [Pid(1), Pid(2)]);
        assert_eq!(arrivals(Some(Vec::new()), &mut needs_scan, listing), []);
    }
}
