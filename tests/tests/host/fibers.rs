//! The stack of a fiber ends at its entry, and is one stack for all fibers.

use memtrace_tests::{Daemon, Recording, Report, Running, Source, Truth, arch, program};

#[track_caller]
fn assert_one_stack(report: &Report, truth: &Truth, expected: &[&str]) {
    let samples: Vec<_> = report.samples.iter().filter(|sample| sample.has("on_fiber")).collect();
    let stacks: Vec<_> = samples.iter().map(|sample| &sample.stack).collect();
    assert_eq!(stacks, [expected]);
    assert_eq!((samples[0].value, &samples[0].truncated), (truth.0["on_fiber"], &None));
}

fn assert_ends_at(name: &str, kind: &str, outermost: &[&str]) {
    let expected = [outermost, &["fiber_main", "on_fiber"]].concat();
    let mut target = Running::target(&[&program(name), kind]);
    let daemon = Daemon::exact(&target.pid());
    let truth = target.step();
    assert_one_stack(&daemon.report(&[]), &truth, &expected);
    let recording = Recording::of(&[&program(name), kind]);
    assert_one_stack(&recording.report(&[]), &recording.truth, &expected);
}

#[test]
fn made_by_makecontext() {
    assert_ends_at("fibers", "makecontext", &[arch::FIBER_ENTRY]);
}

#[test]
fn made_by_makecontext_in_a_static_program() {
    assert_ends_at("fibers-static", "makecontext", &[arch::FIBER_ENTRY]);
}

#[test]
fn made_by_boost_context() {
    assert_ends_at("fibers", "boost", &["make_fcontext", "boost_main"]);
    // The static library keeps the label inside `make_fcontext` to which a fiber returns.
    assert_ends_at("fibers-static", "boost", &["finish", "boost_main"]);
}

#[test]
fn that_returns_into_a_function_which_ends_it() {
    assert_ends_at("fibers", "return-address", &["fiber_exit"]);
}

#[test]
fn that_a_trampoline_calls() {
    assert_ends_at("fibers", "trampoline", &["trampoline", "called_main"]);
}
