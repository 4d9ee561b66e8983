//! The gate goes in and comes out, and memtrace may die at any moment, with no harm to the target.

use std::fs;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use memtrace_tests::{Code, Daemon, Running, memtrace, program, stdout_of};
use nix::sys::signal::Signal;
use rustix::io::Errno;
use rustix::process::{Pid, setpriority_process};

/// The last two have one thread that can be borrowed, which checks that it comes back as it was.
const TARGETS: [(&str, &str); 5] = [
    ("storm-glibc", ""),
    ("storm-musl", ""),
    ("storm-jemalloc", ""),
    ("registers", "sleeping"),
    ("registers", "running"),
];

/// With this niceness, a thread runs ahead of all others.
const FAVOURED: i32 = -20;

struct Storms {
    targets: Vec<Running>,
    code: Vec<Code>,
    pids: String,
    /// The daemon runs with this niceness once it has started.
    niceness: i32,
}

fn is_attached(target: &Running, daemon: &Daemon) -> bool {
    let greeting = format!("tracing pid {} ", target.pid());
    daemon.process.lines.iter().any(|line| line.contains(&greeting))
}

fn set_niceness(process: &Running, niceness: i32) {
    for thread in fs::read_dir(format!("/proc/{}/task", process.pid())).unwrap().flatten() {
        let thread = Pid::from_raw(thread.file_name().to_str().unwrap().parse().unwrap());
        let outcome = setpriority_process(thread, niceness);
        std::assert_matches!(outcome, Ok(()) | Err(Errno::SRCH));
    }
}

impl Storms {
    fn start(count: usize, niceness: i32) -> Self {
        let start = |&(name, mode)| Running::target(&[&program(name), mode]);
        let targets: Vec<_> = TARGETS.iter().cycle().take(count).map(start).collect();
        let pids = targets.iter().map(Running::pid).collect::<Vec<_>>().join(",");
        Self { code: targets.iter().map(Running::code).collect(), targets, pids, niceness }
    }

    /// Returns as the daemon is about to attach.
    fn daemon(&self) -> Daemon {
        let daemon = Daemon::spawn(&self.pids, |daemon| {
            _ = daemon.args(["--gate", "--sample", "1MiB", "--max-overhead", "none"])
        });
        // Under emulation the kernel takes many seconds to verify the daemon's programs, and several times as
        // long if it must share the CPUs with the targets.
        set_niceness(&daemon.process, FAVOURED);
        let begun = Instant::now();
        while !Path::new(&daemon.socket).exists() {
            assert!(begun.elapsed() < Duration::from_secs(300), "the daemon did not start");
            sleep(Duration::from_micros(200));
        }
        set_niceness(&daemon.process, self.niceness);
        daemon
    }

    fn await_attach(&self, daemon: &mut Daemon) {
        while !self.targets.iter().all(|target| is_attached(target, daemon)) {
            daemon.process.read_until("tracing pid");
        }
    }

    /// Asserts that the gate is in each target that the daemon has said it traces.
    fn check_gates(&self, daemon: &Daemon) {
        let log = daemon.process.lines.join("\n");
        assert!(!log.contains("no gate"), "{log}");
        for (target, before) in self.targets.iter().zip(&self.code) {
            // A direct probe changes one byte of the code too, but to a breakpoint.
            assert!(!is_attached(target, daemon) || before.has_new_jump(&target.code()), "{log}");
        }
    }

    /// Every byte is as it was, but for jumps in padding and a detour after the end of the code.
    fn assert_unharmed(self, was_killed: bool) {
        stdout_of(&mut memtrace(&["detach", "--pid", &self.pids]));
        for (mut target, before) in self.targets.into_iter().zip(self.code) {
            let now = target.code();
            let now = if was_killed { now.without_spare_copy(&before) } else { now };
            let changes = before.live_changes(&now);
            assert!(changes.is_empty(), "{changes:#x?}");
            target.step();
            assert!(target.finish().success(), "{:?}", target.lines);
        }
    }
}

fn cycle(targets: usize, rounds: u32, niceness: i32) {
    let storms = Storms::start(targets, niceness);
    for _ in 0..rounds {
        let mut daemon = storms.daemon();
        storms.await_attach(&mut daemon);
        storms.check_gates(&daemon);
        let log = daemon.stop();
        for (target, before) in storms.targets.iter().zip(&storms.code) {
            assert!(before.live_changes(&target.code()).is_empty(), "{log}");
        }
    }
    storms.assert_unharmed(false);
}

/// How long the daemon takes to put a gate into each of so many targets.
fn time_to_attach(targets: usize, niceness: i32) -> Duration {
    let storms = Storms::start(targets, niceness);
    let (mut daemon, begun) = (storms.daemon(), Instant::now());
    storms.await_attach(&mut daemon);
    begun.elapsed()
}

/// The kills are spread evenly over the time that attaching takes, and then detaching.
fn kill(targets: usize, kills: u32, niceness: i32) {
    let attaching = time_to_attach(targets, niceness);
    for round in 0..kills {
        let storms = Storms::start(targets, niceness);
        let mut daemon = storms.daemon();
        let delay = attaching * (2 * round + 1) / (2 * kills);
        let kill_after = |delay, daemon: &mut Daemon| {
            sleep(delay);
            daemon.process.signal(Signal::SIGKILL);
            daemon.process.read_to_end();
        };
        if round % 4 == 3 {
            storms.await_attach(&mut daemon);
            storms.check_gates(&daemon);
            daemon.process.signal(Signal::SIGTERM);
            kill_after(delay / 2, &mut daemon);
        } else {
            kill_after(delay, &mut daemon);
            storms.check_gates(&daemon);
        }
        drop(daemon);
        storms.assert_unharmed(true);
    }
}

#[test]
fn cycles_of_attach_and_detach_harm_no_target() {
    cycle(5, 2, 0);
}

#[test]
fn killing_memtrace_harms_no_target() {
    kill(1, 4, 0);
}

mod slow {
    #[test]
    fn a_thousand_cycles() {
        super::cycle(10, 100, 0);
    }

    #[test]
    fn two_hundred_kills() {
        super::kill(5, 200, 0);
    }

    /// Under emulation there is time only for these, and only if the daemon need not wait for a CPU.
    mod fewer {
        use crate::storms::{FAVOURED, cycle, kill};

        #[test]
        fn two_hundred_cycles() {
            cycle(10, 20, FAVOURED);
        }

        #[test]
        fn fifty_kills() {
            kill(5, 50, FAVOURED);
        }
    }
}
