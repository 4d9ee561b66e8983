//! Stacks are whole, with no frame pointers, through every kind of frame.

use memtrace_tests::{Daemon, Running, Source, program};

fn assert_whole(name: &str) {
    let mut target = Running::target(&[&program(name)]);
    let daemon = Daemon::exact(&target.pid());
    target.step();
    let report = daemon.report(&["--focus", "^leaf$"]);
    let of_size = |bytes| report.samples.iter().find(|sample| sample.value == bytes).unwrap();
    let expected: [(u64, &[&str]); 7] = [
        (11, &["main", "with_alloca"]),
        (12, &["main", "realigned", "with_alloca"]),
        (13, &["main", "interrupted", "handler"]),
        (14, &["main", "sorting", "compare"]),
        (15, &["main", "plugin_allocate", "in_library"]),
        (16, &[&["main"], &["recurse"; 245][..]].concat()),
        (18, &["on_thread"]),
    ];
    for (bytes, functions) in expected {
        let sample = of_size(bytes);
        assert!(
            sample.truncated.is_none() && sample.passes_through(functions),
            "{:?}",
            sample.stack
        );
        assert_eq!(sample.stack.last().unwrap(), "leaf");
    }
    let too_deep = of_size(17);
    assert_eq!(too_deep.truncated.as_deref(), Some("too_deep"));
    assert_eq!((too_deep.stack[0].as_str(), too_deep.stack.len()), ("[truncated]", 257));
}

#[test]
fn through_glibc() {
    assert_whole("stacks-glibc");
}

#[test]
fn through_musl_which_has_no_tables() {
    assert_whole("stacks-musl");
}

#[test]
fn through_libraries_that_come_and_go() {
    let plugins =
        [&program("first-plugin.so"), "in_first", &program("second-plugin.so"), "in_second"];
    let mut target =
        Running::target(&[&[program("life-glibc").as_str(), "plugins"], &plugins[..]].concat());
    let daemon = Daemon::exact(&target.pid());
    let truth = target.step();
    let report = daemon.report(&["--focus", "^in_"]);
    report.assert_exact(&truth);
    assert!(report.samples.iter().all(|sample| sample.passes_through(&[
        "main",
        "load_plugins",
        "plugin_allocate"
    ])));
}
