//! The gate goes in and comes out, and memtrace may die at any moment, with no harm to the target.

use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use memtrace_tests::{Code, Daemon, Running, memtrace, program, wait_until};
use nix::sys::signal::Signal;

/// The reasons for refusing a gate that a crowded machine or a storm of signals can bring about.
const PASSING_REFUSALS: [&str; 3] =
    ["did not stop", "a signal came between", "restartable sequence"];

struct Storms {
    targets: Vec<Running>,
    code: Vec<Code>,
    pids: String,
}

fn is_attached(target: &Running, daemon: &Daemon) -> bool {
    let greeting = format!("tracing pid {} ", target.pid());
    daemon.process.lines.iter().any(|line| line.contains(&greeting))
}

impl Storms {
    fn start(count: usize) -> Self {
        let names = ["storm-glibc", "storm-musl", "storm-jemalloc"].into_iter().cycle().take(count);
        let targets: Vec<_> = names.map(|name| Running::target(&[&program(name)])).collect();
        let pids = targets.iter().map(Running::pid).collect::<Vec<_>>().join(",");
        Self { code: targets.iter().map(Running::code).collect(), targets, pids }
    }

    /// Returns as the daemon is about to attach.
    fn daemon(&self) -> Daemon {
        let daemon = Daemon::spawn(&self.pids, |daemon| {
            _ = daemon.args(["--gate", "--sample", "1MiB", "--max-overhead", "none"])
        });
        let begun = Instant::now();
        while !Path::new(&daemon.socket).exists() {
            assert!(begun.elapsed() < Duration::from_secs(300), "the daemon did not start");
            sleep(Duration::from_micros(200));
        }
        daemon
    }

    fn await_attach(&self, daemon: &mut Daemon) {
        while !self.targets.iter().all(|target| is_attached(target, daemon)) {
            daemon.process.read_until("tracing pid");
        }
    }

    /// Asserts that the gate is in each target that the daemon has said it traces, unless it was refused
    /// for a passing reason. Returns false if any was refused.
    fn check_gates(&self, daemon: &Daemon) -> bool {
        let mut are_all_in = true;
        for (target, before) in self.targets.iter().zip(&self.code) {
            let subject = format!("pid {} ", target.pid());
            let log = daemon.process.lines.iter();
            let refusals: Vec<_> =
                log.filter(|line| line.contains(&subject) && line.contains("no gate")).collect();
            for refusal in &refusals {
                assert!(
                    PASSING_REFUSALS.iter().any(|reason| refusal.contains(reason)),
                    "{refusal}"
                );
                eprintln!("{refusal}");
                are_all_in = false;
            }
            if refusals.is_empty() && is_attached(target, daemon) {
                // A direct probe changes one byte of the code too, but to a breakpoint.
                assert!(before.has_new_jump(&target.code()), "{subject}has no gate");
            }
        }
        are_all_in
    }

    /// Every byte is as it was, but for jumps in padding and the installer after the end of the code.
    fn assert_unharmed(self) {
        // On a crowded machine, the threads may not all stop in time.
        wait_until("all is removed", || {
            memtrace(&["detach", "--pid", &self.pids]).output().unwrap().status.success()
        });
        for (mut target, before) in self.targets.into_iter().zip(self.code) {
            let changes = before.live_changes(&target.code());
            assert!(changes.is_empty(), "{changes:#x?}");
            target.step();
            assert!(target.finish().success(), "{:?}", target.lines);
        }
    }
}

/// Runs the rounds from 0 to `count`. A round returns false if a gate was refused in it, and then it
/// has tested too little to count, so it is run again.
fn run_rounds(count: u32, mut round: impl FnMut(u32) -> bool) {
    let (mut counted, mut refused) = (0, 0);
    while counted < count {
        if round(counted) {
            counted += 1;
        } else {
            refused += 1;
            assert!(refused <= count + 3, "{refused} rounds had a refusal, and {counted} had none");
        }
    }
    eprintln!("{counted} rounds, and {refused} more that had a refusal");
}

fn cycle(targets: usize, rounds: u32) {
    let storms = Storms::start(targets);
    run_rounds(rounds, |_| {
        let mut daemon = storms.daemon();
        storms.await_attach(&mut daemon);
        let are_all_in = storms.check_gates(&daemon);
        daemon.process.signal(Signal::SIGTERM);
        daemon.process.read_until("the history is stored");
        are_all_in
    });
    storms.assert_unharmed();
}

/// How long the daemon takes to put a gate into each of so many targets.
fn time_to_attach(targets: usize) -> Duration {
    let mut attaching = Duration::ZERO;
    run_rounds(1, |_| {
        let storms = Storms::start(targets);
        let (mut daemon, begun) = (storms.daemon(), Instant::now());
        storms.await_attach(&mut daemon);
        attaching = begun.elapsed();
        storms.check_gates(&daemon)
    });
    attaching
}

/// The kills are spread evenly over the time that attaching takes, and then detaching.
fn kill(targets: usize, kills: u32) {
    let attaching = time_to_attach(targets);
    run_rounds(kills, |round| {
        let storms = Storms::start(targets);
        let mut daemon = storms.daemon();
        let delay = attaching * (2 * round + 1) / (2 * kills);
        let kill_after = |delay, daemon: &mut Daemon| {
            sleep(delay);
            daemon.process.signal(Signal::SIGKILL);
            daemon.process.read_to_end();
        };
        let are_all_in;
        if round % 4 == 3 {
            storms.await_attach(&mut daemon);
            are_all_in = storms.check_gates(&daemon);
            daemon.process.signal(Signal::SIGTERM);
            kill_after(delay / 2, &mut daemon);
        } else {
            kill_after(delay, &mut daemon);
            are_all_in = storms.check_gates(&daemon);
        }
        drop(daemon);
        storms.assert_unharmed();
        are_all_in
    });
}

#[test]
fn cycles_of_attach_and_detach_harm_no_target() {
    cycle(3, 2);
}

#[test]
fn killing_memtrace_harms_no_target() {
    kill(1, 4);
}

mod slow {
    #[test]
    fn a_thousand_cycles() {
        super::cycle(10, 100);
    }

    #[test]
    fn two_hundred_kills() {
        super::kill(3, 200);
    }
}
