//! What is lost and who holds the rest, in a program at rest.

use memtrace_tests::{
    Running, Scratch, arch, assert_near, command, memtrace, program, stdout_of, text,
};
use serde_json::{Value, json};

use super::{group, holder, items, notices, number, scan_at_rest};

/// A program at a fixed address has its heap so low that some of libc's counters look like pointers into it.
const LISTING: [&str; 4] = ["glibc", "glibc-static-pie", "jemalloc", "jemalloc-static"];

/// Checks a scan of `lost.c` against that program's own account, and returns the scan.
fn assert_lost_and_held(words: &[&str]) -> Value {
    let target = Running::target(&[words, &["unusual"]].concat());
    let (scan, truth) = (scan_at_rest(&target), target.truth().0);
    assert_eq!((&scan["has_verdict"], &scan["unknown_blocks"]), (&json!(true), &json!(0)));
    // A stale pointer can hide a lost block, but nothing may make a held one look lost.
    let lost = number(&scan["lost_blocks"]);
    assert!((truth["lost"] * 99 / 100..=truth["lost"]).contains(&lost), "{words:?}: {scan:#}");
    for name in ["registry", "inner", "history", "tagged"] {
        assert_eq!(holder(&scan, name)["blocks"], truth[name], "{name} in {words:?}");
    }
    assert_eq!(holder(&scan, "an epoll set")["blocks"], truth["epoll"]);
    assert_near(number(&holder(&scan, "thread ")["blocks"]), truth["thread"], 0.02);
    scan
}

#[test]
fn the_lost_blocks_are_valgrinds_and_each_holder_is_named() {
    // With its heap at the usual low addresses, valgrind now and then takes a number for a pointer.
    let mut valgrind = command(&[
        "valgrind",
        "--leak-check=summary",
        "--aspace-minaddr=0x100000000",
        &program("lost-glibc"),
        "exit",
    ]);
    let summary = text(&valgrind.output().unwrap().stderr);
    let blocks = |kind: &str| {
        let line =
            summary.lines().find(|line| line.contains(kind)).unwrap_or_else(|| panic!("{summary}"));
        line.split(' ').nth_back(1).unwrap().replace(',', "").parse::<u64>().unwrap()
    };
    let expected = blocks("definitely lost:") + blocks("indirectly lost:");
    for allocator in LISTING {
        let scan = assert_lost_and_held(&[&program(&format!("lost-{allocator}"))]);
        assert_near(number(&scan["lost_blocks"]), expected, 0.01);
    }
}

#[test]
fn the_lost_blocks_are_the_programs_own_on_each_allocator_that_lists_them() {
    for allocator in LISTING {
        assert_lost_and_held(&[&program(&format!("lost-{allocator}"))]);
    }
}

#[test]
fn each_group_has_its_verdict_and_its_path() {
    let scan = assert_lost_and_held(&[&program("lost-glibc")]);
    let (plain, payloads) = (group(&scan, "size", 200), group(&scan, "size", 1000));
    assert_eq!((&plain["blocks"], &plain["verdict"]), (&json!(10_000), &json!("lost")));
    assert_eq!((&payloads["lost_bytes"], &payloads["verdict"]), (&json!(0), &json!("held")));
    assert_eq!(holder(payloads, "registry")["path"], json!(["40 B", "1000 B"]));
    assert_eq!(holder(&scan, "registry")["sole_bytes"], 5000 * 1040);
    assert_eq!(items(&scan["paths"]).map(|it| number(&it["bytes"])).sum::<u64>(), scan["bytes"]);
    assert!(notices(&scan).contains("in a register") && notices(&scan).contains("tagged"));
}

fn assert_with_glibc_in(libraries: &str) {
    let loader = format!("{libraries}/{}", arch::LOADER);
    assert_lost_and_held(&[&loader, "--library-path", libraries, &program("lost-any-glibc")]);
}

#[test]
fn with_glibc_2_17() {
    assert_with_glibc_in(&arch::conda_glibc("2.17"));
}

#[test]
fn with_glibc_2_28() {
    assert_with_glibc_in(&arch::conda_glibc("2.28"));
}

#[test]
fn with_the_glibcs_of_debian_13_and_14() {
    assert_with_glibc_in(&arch::debian_glibc("trixie"));
    assert_with_glibc_in(&arch::debian_glibc("forky"));
}

#[test]
fn a_stripped_programs_variable_is_named_by_its_address_or_from_its_debug_file() {
    let symbols = stdout_of(&mut command(&["nm", "--demangle", &program("kinds")]));
    let line = symbols.lines().find(|line| line.ends_with(" shop::coupons")).unwrap();
    let address = u64::from_str_radix(line.split(' ').next().unwrap(), 16).unwrap();
    let scratch = Scratch::default();
    let target = Running::target(&[&scratch.copy(program("kinds-stripped"), "alone/kinds")]);
    let coupons = |scan: &Value| group(scan, "type", "shop::Coupon")["holders"][0]["name"].clone();
    assert_eq!(coupons(&scan_at_rest(&target)), format!("kinds+{address:#x}"));

    scratch.copy(program("kinds.debug"), "debug/kinds.debug");
    let scan = super::scan(&target.pid(), &["--holders", "--debug-dir", &scratch.path("debug")]);
    assert_eq!(coupons(&scan), "shop::coupons");
    assert_eq!(holder(&scan, "passwords")["name"], "passwords");
}

#[test]
fn the_flamegraph_leads_from_the_holders_to_the_types() {
    let (target, scratch) = (Running::target(&[&program("kinds")]), Scratch::default());
    target.wait_until_asleep();
    stdout_of(&mut memtrace(&["heap", "--pid", &target.pid(), "-o", &scratch.path("out.svg")]));
    let picture = std::fs::read_to_string(scratch.path("out.svg")).unwrap();
    // There are 20,000 carts of 24 bytes, and each has two items of 72.
    for title in [
        "[lost] (",
        "shop::carts (",
        "shop::Cart&lt;shop::Item&gt; (3,360,000 bytes",
        "shop::Item (2,880,000 bytes",
    ] {
        assert!(picture.contains(&format!("<title>{title}")), "{title} is not in\n{picture}");
    }
}
