//! The gate goes in and comes out, and memtrace may die at any moment, with no harm to the target.

use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use memtrace_tests::{Daemon, Running, memtrace, program, wait_until};
use nix::sys::signal::Signal;

struct Storms {
    targets: Vec<Running>,
    code: Vec<Vec<u8>>,
    pids: String,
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
        daemon.process.read_until(&format!("tracing pid {} ", self.targets.last().unwrap().pid()));
    }

    /// Every byte is as it was, but for jumps in padding and the installer after the end of the code.
    fn assert_unharmed(self) {
        // On a crowded machine, the threads may not all stop in time.
        wait_until("all is removed", || {
            memtrace(&["detach", "--pid", &self.pids]).output().unwrap().status.success()
        });
        for (mut target, before) in self.targets.into_iter().zip(self.code) {
            let is_dead = |&byte: &u8| {
                matches!(byte, 0x00 | 0x0f | 0x1f | 0x2e | 0x40 | 0x44 | 0x66 | 0x80 | 0x84 | 0x90)
            };
            let changed: Vec<u8> = before
                .iter()
                .zip(target.code())
                .filter(|&(&old, new)| old != new)
                .map(|(&old, _)| old)
                .collect();
            assert!(changed.iter().all(is_dead), "{changed:x?}");
            target.step();
            assert!(target.finish().success(), "{:?}", target.lines);
        }
    }
}

fn cycle(targets: usize, rounds: usize) {
    let storms = Storms::start(targets);
    let mut refusals = 0;
    for _ in 0..rounds {
        let mut daemon = storms.daemon();
        storms.await_attach(&mut daemon);
        daemon.process.signal(Signal::SIGTERM);
        daemon.process.read_until("the history is stored");
        refusals += daemon.process.lines.iter().filter(|line| line.contains("no gate")).count();
    }
    eprintln!("{} cycles, {refusals} refused", targets * rounds);
    assert!(refusals < targets * rounds);
    storms.assert_unharmed();
}

/// The kills are spread evenly over the time that attaching takes, and then detaching.
fn kill(targets: usize, kills: u32) {
    let timed = Storms::start(targets);
    let (mut daemon, begun) = (timed.daemon(), Instant::now());
    timed.await_attach(&mut daemon);
    let attaching = begun.elapsed();
    drop((daemon, timed));
    for round in 0..kills {
        let storms = Storms::start(targets);
        let mut daemon = storms.daemon();
        let mut window = attaching;
        if round % 4 == 3 {
            storms.await_attach(&mut daemon);
            daemon.process.signal(Signal::SIGTERM);
            window /= 2;
        }
        sleep(window * (2 * round + 1) / (2 * kills));
        drop(daemon);
        storms.assert_unharmed();
    }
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
