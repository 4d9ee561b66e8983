//! Series of dumps: their order, their processes, and the moments that queries choose.

use std::fs::{self, File};
use std::time::{Duration, SystemTime};

use memtrace_profile::profile::Metric;
use memtrace_profile::query::{At, Filter, Query};
use memtrace_profile::render::caption;
use memtrace_profile::time::Time;
use memtrace_profile::{Error, Source};
use tempfile::TempDir;

use crate::Dumps;

const START: u64 = 1_800_000_000;
const DAY: u64 = 86_400;

/// A dump in which two stacks hold these many bytes, of the run whose stack ends at `run`.
fn dump([first, second]: [u64; 2], run: u32) -> String {
    format!(
        "heap profile: 0: 0 [0: 0] @ heapprofile
1: {first} [1: {first}] @ 0x1011
1: {second} [9: 900] @ 0x1021
MAPPED_LIBRARIES:
1000-2000 r-xp 00000000 00:00 1 /nowhere/ser\x1bver
7000-{run} rw-p 00000000 00:00 0 [stack]
"
    )
}

/// Opens a directory of files, each given by its name, its time after `START` and its text.
fn open(files: &[(&str, u64, String)]) -> Dumps {
    let directory = TempDir::new().unwrap();
    for (name, seconds, text) in files {
        let path = directory.path().join(name);
        fs::write(&path, text).unwrap();
        let time = SystemTime::UNIX_EPOCH + Duration::from_secs(START + seconds);
        File::open(path).unwrap().set_modified(time).unwrap();
    }
    Dumps::open(&[directory.path().into()], &[]).unwrap()
}

fn time(seconds: u64) -> Time {
    Time::Absolute((START + seconds) * 1000)
}

fn levels(dumps: &Dumps) -> Vec<Vec<u64>> {
    let timelines = dumps.timelines(&Query::default()).unwrap().into_iter();
    timelines.map(|it| it.points.iter().map(|point| point.levels.heap_bytes).collect()).collect()
}

#[test]
fn dumps_are_ordered_by_their_numbers_where_their_times_do_not_tell() {
    for files in [
        [("a.7.9.i9.heap", 5), ("a.7.10.m0.heap", 0), ("a.7.11.f.heap", 0)],
        [("a.9999.heap", 0), ("a.10000.heap", 0), ("a.10001.heap", 0)],
        [("heap-9", 0), ("heap-10", 0), ("heap-100", 0)],
        [("warm", 0), ("busy", 1), ("after", 2)],
    ] {
        let numbered = files.into_iter().zip(1..);
        let files: Vec<_> =
            numbered.map(|((name, at), n)| (name, at, dump([n, 0], 8000))).collect();
        assert_eq!(levels(&open(&files)), [[1, 2, 3]], "{}", files[0].0);
    }
}

#[test]
fn a_dump_that_is_days_old_keeps_its_own_figures() {
    let dumps = open(&[
        ("a.0001.heap", 0, dump([10, 5], 8000)),
        ("a.0002.heap", 1, dump([20, 500], 8000)),
        ("a.0003.heap", 2, dump([30, 5], 8000)),
        ("a.0004.heap", 30 * DAY, dump([90, 0], 8000)),
    ]);
    let total = |query| dumps.profile(&query).map(|profile| profile.total());
    let at = |at| Query { at: Some(at), ..Query::default() };
    for (moment, bytes) in [(0, 15), (1, 520), (2, 35), (29 * DAY, 35), (31 * DAY, 90)] {
        assert_eq!(total(at(At::Time(time(moment)))).unwrap(), bytes);
    }
    assert_eq!(total(at(At::Peak)).unwrap(), 520);
    std::assert_matches!(total(at(At::Time(Time::Ago(31 * DAY * 1000)))), Err(Error::Invalid(_)));

    let since = |metric| Query { metric, since: Some(time(1)), ..Query::default() };
    assert_eq!(total(since(Metric::AllocSpace)).unwrap(), 70);
    let gained = dumps.profile(&since(Metric::InuseSpace)).unwrap();
    assert_eq!(gained.total(), 70);
    assert!(gained.notices.concat().contains("leaves out those that shrank"));
    let empty = total(Query { until: Some(time(1)), ..since(Metric::InuseSpace) });
    assert!(empty.unwrap_err().to_string().contains("--since takes two dumps"));
}

#[test]
fn each_process_and_each_run_under_one_pid_is_a_trace() {
    let dumps = open(&[
        ("a.1.0.i0.heap", 0, dump([1, 0], 8000)),
        ("a.2.0.i0.heap", 1, dump([20, 0], 8000)),
        ("a.1.1.i1.heap", 2, dump([2, 0], 8000)),
        ("b.1.0.i0.heap", 3, dump([300, 0], 9000)),
        ("by-hand", 4, dump([400, 0], 9000)),
    ]);
    assert_eq!(levels(&dumps), [vec![1, 2], vec![20], vec![300, 400]]);
    let profile = dumps.profile(&Query::default()).unwrap();
    assert!(profile.total() == 422 && profile.notices[0].contains("3 processes"));
    let filter = Filter { pids: vec![2], ..Filter::default() };
    assert_eq!(dumps.profile(&Query { filter, ..Query::default() }).unwrap().total(), 20);
}

#[test]
fn a_broken_dump_is_left_out_of_its_series_and_other_files_are_passed_over() {
    let dumps = open(&[
        ("a.0001.heap", 0, dump([1, 0], 8000)),
        ("a.0002.heap", 1, dump([2, 0], 8000)[..60].to_owned()),
        ("notes.txt", 2, "It leaks on Mondays.".to_owned()),
    ]);
    let profile = dumps.profile(&Query::default()).unwrap();
    assert_eq!((profile.total(), profile.notices.len()), (1, 1));
    assert!(profile.notices[0].contains("a.0002.heap is cut short"));
    let shown = caption::headline(&profile);
    assert!(shown.contains("ser\u{fffd}ver") && !shown.contains('\x1b'), "{shown}");
}
