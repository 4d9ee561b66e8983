//! Borrows one thread of a process, without disturbing any call that the process waits in.
//!
//! A stop makes many system calls fail or return short, so no thread is ever stopped at random. One
//! that runs is caught in user mode, by a signal that does nothing. One that sleeps is taken only from
//! a call that the kernel resumes by itself. All other threads go on as they were.

use std::collections::BTreeMap;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::sys::ptrace::{self, Options};

use super::activity::{Activity, State};
use super::arch::repeat_interrupted_call;
use super::cgroup::Cgroup;
use super::hold::Hold;
use super::perf;
use super::process::Process;
use super::ptrace::{Wait, next_stop, resume};
use super::restrictions::ptrace_ban;
use crate::model::Pid;

/// The time between two looks at the threads.
const GLANCE: Duration = Duration::from_millis(1);
/// Once this many threads have been looked at and one of them will do, the others are spared.
const ENOUGH_THREADS: usize = 64;
/// A running thread is given this long to reach user mode if a sleeping one would do too.
const SHORT_WAIT: Duration = Duration::from_millis(10);
/// A cgroup's CPU limit can keep a thread from running for a second.
pub(crate) const LONG_WAIT: Duration = Duration::from_secs(2);
/// If threads are found but cannot be used, this many attempts are made after the time is up. Only those wait long
/// for a thread, as they must on a crowded machine.
const LATE_ATTEMPTS: u32 = 4;

/// Where a stopped thread comes from.
#[derive(Clone, Copy)]
pub(crate) enum Lender<'a> {
    /// Nobody has the process under ptrace. The search for a thread ends at this instant.
    Seize { until: Instant },
    /// We launched the process, and hold the thread that has just mapped the code in question. No
    /// other thread can be running that code yet.
    Held(&'a Hold),
}

#[derive(Debug, thiserror::Error)]
#[error("none of its threads can be borrowed: {0}")]
pub(crate) struct NoThread(NotNow);

/// Why a thread cannot be used at the moment. The job has changed nothing, and may be tried again.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(crate) enum NotNow {
    #[error("each waits in a call that a stop would disturb, or is not running its own code")]
    NotCaught,
    #[error("the last one that was tried had a signal to handle")]
    Signalled,
    #[error("the last one that was tried was in a restartable sequence")]
    InSequence,
    #[error(
        "the last one that was tried was using more vector registers than there is room to keep"
    )]
    TooManyRegisters,
}

/// What each thread was doing at one moment.
type Look = BTreeMap<Pid, Activity>;

/// A thread, and the way to stop it.
enum Candidate {
    Running { thread: Pid, signal: i32, patience: Duration },
    Sleeping { thread: Pid, activity: Activity },
}

impl Lender<'_> {
    /// Runs `job` with a stopped thread. A job that fails with [`NotNow`] is tried again.
    pub(crate) fn lend(
        self,
        process: &Process,
        job: impl Fn(Pid) -> Result<()> + Send + Sync + 'static,
    ) -> Result<()> {
        let until = match self {
            Self::Held(hold) => return hold.run(Box::new(job)),
            Self::Seize { until } => until,
        };
        if let Some(ban) = ptrace_ban() {
            bail!(ban);
        }
        if let Some(debugger @ 1..) = process.status()?.number::<u32>("TracerPid") {
            bail!("it is being debugged, by pid {debugger}");
        }
        // A frozen thread can be stopped and sent on a detour, but would take that only once thawed.
        ensure!(!Cgroup::of(process).is_frozen(process), "its cgroup is frozen; thaw it first");
        let (mut before, mut lately) = (Look::new(), Look::new());
        let (mut attempts, mut late_attempts, mut obstacle) = (0, 0, NotNow::NotCaught);
        loop {
            let (now, is_late) = (look(process)?, Instant::now() >= until);
            let candidates = choose([&before, &lately, &now], is_late, attempts);
            let is_hopeless = candidates.is_empty() || late_attempts >= LATE_ATTEMPTS;
            ensure!(!(is_late && is_hopeless && !before.is_empty()), NoThread(obstacle));
            for candidate in candidates {
                // A thread that has not stopped can be let go only by the exit of its tracer.
                let tracer = thread::scope(|scope| scope.spawn(|| candidate.run(&job)).join());
                let Err(error) = tracer.map_err(|_| anyhow!("borrowing a thread failed"))? else {
                    return Ok(());
                };
                obstacle = error.downcast()?;
                tracing::debug!("could not borrow a thread: {obstacle:?}");
                attempts += 1;
                late_attempts += u32::from(is_late);
                lately = look(process)?;
            }
            thread::sleep(if before.is_empty() { GLANCE } else { GLANCE * 5 });
            before = now;
        }
    }
}

/// Runs `job` as the debugger of a thread that is stopping or has stopped already.
pub(crate) fn as_debugger_of<T: Send>(
    stopped: Pid,
    job: impl FnOnce() -> Result<T> + Send,
) -> Result<T> {
    let debug = || {
        ptrace::seize(stopped.for_nix(), Options::empty()).context("ptrace is refused")?;
        job()
    };
    // The debugger's exit lets go of the thread, and leaves it as it was.
    thread::scope(|scope| scope.spawn(debug).join())
        .map_err(|_| anyhow!("debugging a thread failed"))?
}

fn look(process: &Process) -> Result<Look> {
    let (mut seen, mut has_one) = (Look::new(), false);
    for thread in process.threads()? {
        if has_one && seen.len() >= ENOUGH_THREADS {
            break;
        }
        if let Some(activity) = Activity::of(thread) {
            has_one = has_one || activity.state(thread) == State::Resumable;
            seen.insert(thread, activity);
        }
    }
    // The ID of a process that has exited may have gone to a stranger.
    ensure!(!seen.is_empty() && !process.has_exited(), "it has exited");
    Ok(seen)
}

/// The threads to try, best first. Each `turn` prefers others.
///
/// An attempt on a running thread can take so long that one which sleeps in short spells has always woken since
/// the look `before` it. So a sleeper need only be as it was `lately`, after the last attempt.
fn choose([before, lately, now]: [&Look; 3], is_late: bool, turn: usize) -> Vec<Candidate> {
    let (mut runners, mut sleepers) = (Vec::new(), Vec::new());
    for (&thread, activity) in now {
        let Some(earlier) = before.get(&thread) else { continue };
        match activity.state(thread) {
            State::Resumable if activity == earlier || lately.get(&thread) == Some(activity) => {
                sleepers.push((thread, activity))
            }
            State::Repeatable if activity == earlier && is_late => {
                sleepers.push((thread, activity))
            }
            State::Repeatable | State::Blocked if activity == earlier => {}
            State::Running | State::Resumable | State::Repeatable | State::Blocked => {
                runners.extend(activity.harmless_signal(earlier).map(|signal| (thread, signal)))
            }
        }
    }
    // Catching a runner is free of races. A sleeper may wake just as it is being stopped.
    let patience = if sleepers.is_empty() && (is_late || runners.len() == 1) {
        LONG_WAIT / LATE_ATTEMPTS
    } else {
        SHORT_WAIT
    };
    let runner = runners.into_iter().cycle().nth(turn);
    let runner = runner.map(|(thread, signal)| Candidate::Running { thread, signal, patience });
    let sleeper = sleepers.into_iter().cycle().nth(turn);
    let sleeper =
        sleeper.map(|(thread, seen)| Candidate::Sleeping { thread, activity: seen.clone() });
    runner.into_iter().chain(sleeper).collect()
}

impl Candidate {
    fn run(&self, job: impl Fn(Pid) -> Result<()>) -> Result<()> {
        let (Self::Running { thread, .. } | Self::Sleeping { thread, .. }) = *self;
        if let Err(error) = ptrace::seize(thread.for_nix(), Options::PTRACE_O_TRACESYSGOOD) {
            ensure!(Activity::of(thread).is_some(), NotNow::NotCaught);
            bail!("ptrace is refused ({error}): is it being debugged?");
        }
        let stop = match self {
            // Without a timer, as under `kernel.perf_event_paranoid` 3, only sleepers can be had.
            Self::Running { signal, patience, .. } => perf::signal_in_user_mode(thread, *signal)
                .map_or(Wait::TimedOut, |_timer| next_stop(thread, *patience)),
            Self::Sleeping { activity, .. } if activity.is_in_same_call(thread) => {
                ptrace::interrupt(thread.for_nix())
                    .map_or(Wait::Exited, |()| next_stop(thread, LONG_WAIT))
            }
            Self::Sleeping { .. } => Wait::TimedOut,
        };
        ensure!(matches!(stop, Wait::Stopped(_)), NotNow::NotCaught);
        let since = Instant::now();
        let seen = match self {
            Self::Sleeping { activity, .. } => activity.call(),
            Self::Running { .. } => None,
        };
        repeat_interrupted_call(thread, seen);
        let outcome = job(thread);
        resume(libc::PTRACE_DETACH, thread, next_stop(thread, Duration::ZERO).signal());
        tracing::debug!("borrowed a thread for {:.2} ms", since.elapsed().as_secs_f64() * 1e3);
        outcome
    }
}
