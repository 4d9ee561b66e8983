//! A process that cannot be stopped gets no gate, and the attempt costs the other traces nothing.

use std::fs;

use memtrace_tests::{Daemon, Freezer, Running, Source, program, stdout_of};

use crate::daemon::leaking;

/// Gives `target` to a daemon with `--gate`, while another process that it traces maps heavily.
/// Returns the daemon, once the gate has been refused for `reason`.
fn refused_beside_a_busy_trace(target: &Running, reason: &str) -> Daemon {
    let mut busy = Running::target(&[&program("neighbours-glibc"), "mapping"]);
    let daemon = Daemon::start(&busy.pid(), &["--gate", "--max-overhead", "none"]);
    busy.resume();
    busy.read_until("mapping");
    stdout_of(&mut daemon.ask(&["start", "--pid", &target.pid()]));
    let truth = busy.step();
    daemon.report(&["--pid", &busy.pid(), "--metric", "mapped_space"]).assert_exact(&truth);

    let report = daemon.report(&["--pid", &target.pid()]);
    let notices = report.traces[0]["notices"].as_array().unwrap();
    let mut texts = notices.iter().map(|notice| notice.as_str().unwrap());
    assert!(
        texts.any(|text| text.starts_with("no gate for") && text.contains(reason)),
        "{notices:?}"
    );
    daemon
}

#[test]
fn a_frozen_process_is_refused_a_gate_and_left_as_it_was() {
    let freezer = Freezer::new("frozen");
    let mut target = leaking();
    freezer.freeze(&target.pid());
    let daemon = refused_beside_a_busy_trace(&target, "frozen");
    freezer.thaw();
    let truth = target.step();
    daemon.report(&["--pid", &target.pid()]).assert_exact(&truth);
    let maps = fs::read_to_string(format!("/proc/{}/maps", target.pid())).unwrap();
    assert!(!maps.contains("memtrace-gate"), "{maps}");
    assert!(target.finish().success());
}

#[test]
fn a_thread_in_vfork_is_no_obstacle_to_a_gate() {
    let mut target = Running::target(&[&program("neighbours-glibc"), "unstoppable"]);
    let daemon = Daemon::start(&target.pid(), &["--gate"]);
    assert!(daemon.status().contains("through the gate"), "{}", daemon.status());
    let truth = target.step();
    daemon.report(&["--pid", &target.pid()]).assert_exact(&truth);
    assert!(target.finish().success());
}
