//! What does not fit in the ring or the maps is counted as lost, and the trace recovers where it can.
//!
//! Each test stops the daemon while its target overflows them. The losses `allocations` and `stacks` are
//! counted in `floods.rs` and in the kernel's `sampling.rs`.

use memtrace_tests::{Daemon, Report, Running, Source, program, wait_until, with_stolen_time};

const PAGE_BYTES: u64 = 4096;
const MAPPED_SPACE: [&str; 2] = ["--metric", "mapped_space"];

/// Lets a process fill the ring, run so many children, and exec. Returns the report of the old trace.
fn exec_after_a_flood(children: &str) -> Report {
    let next = program("volume-glibc");
    let mut target =
        Running::target(&[&program("overflow-glibc"), "exec", children, &next, "blocks", "10"]);
    let (pid, daemon) = (target.pid(), Daemon::exact(&target.pid()));
    let before = target.step();
    daemon.report(&[]).assert_exact(&before);
    daemon.process.stopped_during(|| {
        target.resume();
        target.read_until("ready");
    });
    wait_until("the new program is probed", || {
        let traces = daemon.traces();
        traces
            .iter()
            .any(|trace| trace["name"] == "volume-glibc" && trace["allocators"][0] == "glibc")
    });
    let mut after = target.step();
    after.take("before_exec");
    daemon.report(&["--pid", &pid]).assert_exact(&after);
    let old = daemon.report(&["--pid", &pid, "--previous"]);
    assert_eq!(old.traces[0]["end"]["reason"], "exec");
    assert_eq!(old.figures(&before), before.0);
    old
}

#[test]
fn a_flood_of_new_code_leaves_room_for_the_event_of_an_exec() {
    assert_eq!(exec_after_a_flood("100").lost("process_events"), 0);
}

/// The last eighth of the ring holds about 33,000 events, and each child makes two.
#[test]
fn an_exec_whose_event_is_lost_still_begins_a_new_trace() {
    let lost = exec_after_a_flood("20000").lost("process_events");
    assert!((1..=2 * 20_000 + 1).contains(&lost), "{lost}");
}

#[test]
fn reported_and_lost_mapping_calls_add_up_to_those_that_were_made() {
    let mut target = Running::target(&[&program("overflow-glibc"), "maps"]);
    let daemon = Daemon::exact(&target.pid());
    let truth = daemon.process.stopped_during(|| target.step());
    let report = daemon.report(&MAPPED_SPACE);
    let lost = report.lost("mapping_calls");
    assert!(lost > 0);
    assert_eq!(report.under("mapping_pages") + lost * PAGE_BYTES, truth.0["mapping_pages"]);
}

#[test]
fn mapped_space_comes_back_to_the_truth_after_an_unmap_was_lost() {
    let mut target = Running::target(&[&program("overflow-glibc"), "unmap"]);
    let daemon = Daemon::exact(&target.pid());
    target.step();
    assert!(daemon.report(&MAPPED_SPACE).under("released_region") > 0);
    let truth = daemon.process.stopped_during(|| target.step());
    assert!(daemon.report(&MAPPED_SPACE).lost("mapping_calls") > 0);
    wait_until("the unmapped region is gone from the report", || {
        daemon.report(&MAPPED_SPACE).figures(&truth) == truth.0
    });
}

/// Frees and CPU samples are lost only when the maps and the ring are both full. That takes over
/// 100,000 stacks, which are slow to name, so one test covers both.
#[test]
fn reported_and_lost_frees_and_cpu_samples_add_up_to_the_truth() {
    const BLOCK_BYTES: u64 = 10;
    const CPU_HZ: u64 = 199;
    let mut target = Running::target(&[&program("overflow-glibc"), "changes"]);
    let options = ["--sample=exact", "--max-overhead=none", &format!("--cpu-hz={CPU_HZ}")];
    let daemon = Daemon::start(&target.pid(), &options);
    for _ in 0..5 {
        target.step();
        // A query makes the daemon empty the ring and the maps.
        daemon.status();
    }
    let cpu_ns = || daemon.report(&["--metric", "cpu"]).total;
    let cpu_ns_before = cpu_ns();
    let (truth, stolen) =
        with_stolen_time(&target.pid(), || daemon.process.stopped_during(|| target.step()));

    let heap = daemon.report(&[]);
    let (lost_frees, lost_samples) = (heap.lost("frees"), heap.lost("cpu_samples"));
    assert!(lost_frees > 0 && lost_samples > 0, "{:?}", heap.losses);
    assert_eq!(heap.total, truth.0["outer_level"] + lost_frees * BLOCK_BYTES);
    let counted = cpu_ns() - cpu_ns_before + lost_samples * 1_000_000_000 / CPU_HZ;
    let spent = truth.0["last_step"];
    assert!(
        (spent * 9 / 10..=spent * 11 / 10 + stolen).contains(&counted),
        "{counted} ns of {spent}, with {lost_samples} samples lost and {stolen} ns stolen"
    );
}
