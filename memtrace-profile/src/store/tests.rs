//! The store against a naive model of every block, through merging, checkpoints and retention.

mod coverage;
mod verdicts;

use std::collections::BTreeMap;
use std::time::Duration;

use proptest::collection::{SizeRange, vec};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use tempfile::NamedTempFile;

use super::*;
use crate::profile::{Metric, Profile};
use crate::query::{At, Filter, Query, Selection, View};
use crate::record::{Account, Change, Location, LocationId, Stack, StackId, Update, Weight};
use crate::render::pprof::Pprof;
use crate::time::{Tick, Time, period_of, start_of};
use crate::trace::{End, EndReason, Point, Trace, TraceId};
use crate::{Error, Source};

const START: Tick = Tick(1_700_000_013);
const STACKS: u32 = 400;

/// One allocation of a simulated program.
#[derive(Clone, Copy, Debug)]
struct Allocation {
    stack: u32,
    bytes: u64,
    lifetime_seconds: u32,
}

/// The allocations that a simulated program makes over and over, 60 in each second. Their lifetimes
/// range from an instant to two hours, and most are short.
fn programs(length: impl Into<SizeRange>) -> impl Strategy<Value = Vec<Allocation>> {
    let allocation = (0..STACKS, 0..9999_u64, 0..8192_u32, 0..14_u32).prop_map(
        |(stack, bytes, longest, halvings)| Allocation {
            stack,
            bytes,
            lifetime_seconds: longest >> halvings,
        },
    );
    vec(allocation, length)
}

/// Windows to ask for. Each is three places in a trace, to be sorted into `since`, `until` and `at`.
fn windows() -> impl Strategy<Value = Vec<[Index; 3]>> {
    vec(any::<[Index; 3]>(), 60)
}

/// Each case writes a whole store, so there are few of them, and little shrinking. Set
/// `PROPTEST_RNG_SEED` and `PROPTEST_CASES` to try others.
fn cases(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        max_shrink_iters: 32,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

struct Block {
    stack: u32,
    bytes: u64,
    born: Tick,
    freed: Tick,
}

fn history(retain_seconds: u64, max_disk: u64) -> Purpose {
    Purpose::History(Retention { retain: Duration::from_secs(retain_seconds), max_disk })
}

fn update(id: u32, name: &str, tick: Tick, ends: bool) -> Update {
    let end = ends.then_some(End { at_ms: start_of(tick + 1), reason: EndReason::Detached });
    Update {
        trace: Trace {
            id: TraceId(id),
            pid: id,
            name: name.into(),
            started_ms: start_of(tick),
            end,
            allocators: vec!["glibc".into()],
            ..Trace::default()
        },
        point: Some(Point { start: tick, end: tick + 1, ..Point::default() }),
        ..Update::default()
    }
}

/// Writes a trace of blocks with mixed lifetimes, filing births as the kernel does.
fn simulate(program: &[Allocation], purpose: Purpose, seconds: u32) -> (NamedTempFile, Vec<Block>) {
    let mut allocations = program.iter().copied().cycle();
    let file = NamedTempFile::new().unwrap();
    let mut writer = Writer::open(file.path(), purpose).unwrap();
    let mut blocks = Vec::<Block>::new();
    let mut deaths: BTreeMap<Tick, Vec<usize>> = BTreeMap::new();
    for tick in (0..seconds).map(|second| START + second) {
        let is_last = tick == START + seconds - 1;
        let mut update = update(1, "p", tick, is_last);
        update.trace.started_ms = start_of(START);
        if tick == START {
            for id in 0..STACKS {
                update
                    .locations
                    .push((LocationId(id), Location { offset: id.into(), ..Location::default() }));
                update
                    .stacks
                    .push((StackId(id), Stack { locations: vec![LocationId(id)], cut: None }));
            }
        }
        for Allocation { stack, bytes, lifetime_seconds } in allocations.by_ref().take(60) {
            let freed = tick + lifetime_seconds;
            let block = Block { stack, bytes, born: tick, freed };
            let change =
                Change::allocated(StackId(block.stack), tick, Weight::exact(block.bytes, 1));
            update.changes.push((Account::Heap, change));
            deaths.entry(freed).or_default().push(blocks.len());
            blocks.push(block);
        }
        for index in deaths.remove(&tick).unwrap_or_default() {
            let Block { stack, bytes, born, .. } = blocks[index];
            let change =
                Change::freed(StackId(stack), period_of(born, tick).0, Weight::exact(bytes, 1));
            update.changes.push((Account::Heap, change));
        }
        writer.append(&[update]).unwrap();
        assert!(writer.fits_disk(), "the store is too large at {tick:?}");
    }
    writer.close().unwrap();
    (file, blocks)
}

fn at(tick: Tick) -> Option<Time> {
    Some(Time::Absolute(start_of(tick)))
}

fn assert_agrees(profile: &Profile, blocks: &[Block]) {
    let window = profile.window;
    let mut expected: BTreeMap<u64, u64> = BTreeMap::new();
    for block in blocks.iter().filter(|block| (window.since..window.until).contains(&block.born)) {
        if block.bytes > 0 && (block.freed >= window.at || profile.metric == Metric::AllocSpace) {
            *expected.entry(block.stack.into()).or_default() += block.bytes;
        }
    }
    let found =
        profile.samples.iter().map(|s| (profile.frames_of(s).next().unwrap().offset, s.value));
    assert_eq!(found.collect::<BTreeMap<_, _>>(), expected, "{window:?}");
}

fn assert_any_window_agrees(
    file: &NamedTempFile,
    blocks: &[Block],
    seconds: u32,
    windows: &[[Index; 3]],
) {
    let reader = Reader::open(file.path()).unwrap();
    assert_agrees(&reader.profile(&Query::default()).unwrap(), blocks);
    for (places, metric) in
        windows.iter().zip([Metric::InuseSpace, Metric::AllocSpace].into_iter().cycle())
    {
        let mut ticks = places.map(|place| START + place.index(seconds as usize) as u32);
        ticks.sort_unstable();
        let [since, until, moment] = [ticks[0], ticks[1] + 1, ticks[2] + 1];
        let query = Query {
            metric,
            since: at(since),
            until: at(until),
            at: at(moment).map(At::Time),
            ..Query::default()
        };
        let profile = reader.profile(&query).unwrap();
        assert!(
            profile.window.since <= since
                && profile.window.until >= until
                && profile.window.at >= moment
        );
        assert_agrees(&profile, blocks);
    }
}

fn count(file: &NamedTempFile, table: &str) -> u32 {
    let db = rusqlite::Connection::open(file.path()).unwrap();
    db.query_row(&format!("SELECT count(*) FROM {table}"), [], |row| row.get(0)).unwrap()
}

proptest! {
    #![proptest_config(cases(1))]

    #[test]
    fn every_window_is_exact_through_merging_and_checkpoints(
        program in programs(4999),
        windows in windows(),
    ) {
        let (file, blocks) = simulate(&program, Purpose::Recording, 2500);
        assert_any_window_agrees(&file, &blocks, 2500, &windows);
        assert!(count(&file, "buckets") < 420 && count(&file, "points") < 420);
        assert!((1..10).contains(&count(&file, "checkpoints")));

        let last_minute = Query { since: Some(Time::Ago(60_000)), ..Query::default() };
        let window = Reader::open(file.path()).unwrap().profile(&last_minute).unwrap().window;
        assert_eq!((window.since, window.at), (START + 2440, START + 2500));
    }

    #[test]
    fn history_past_retention_folds_into_a_baseline_that_keeps_its_totals(
        program in programs(4999),
        windows in windows(),
    ) {
        for retain in [50, 600] {
            let (file, blocks) = simulate(&program, history(retain, 1 << 30), 1500);
            assert_any_window_agrees(&file, &blocks, 1500, &windows);
            let reader = Reader::open(file.path()).unwrap();
            let timeline = reader.timelines(&Query::default()).unwrap().remove(0);
            let kept = u64::from((START + 1500).since(timeline.points[0].end));
            assert!(kept.abs_diff(retain) <= retain / 4, "{kept} s kept");
        }
    }

    #[test]
    fn the_store_stays_under_max_disk(program in programs(4999), windows in windows()) {
        let (file, blocks) = simulate(&program, history(86_400, 400_000), 1000);
        assert!(file.as_file().metadata().unwrap().len() <= 400_000);
        assert_any_window_agrees(&file, &blocks, 1000, &windows);
    }
}

proptest! {
    #![proptest_config(cases(8))]

    #[test]
    fn for_any_program_and_retention_the_store_and_its_excerpts_agree_with_the_model(
        seconds in 200..1400_u32,
        retain in 20..2020_u64,
        max_disk in select(&[1_u64 << 20, 1 << 30][..]),
        program in programs(1..5000),
        windows in windows(),
    ) {
        let (file, blocks) = simulate(&program, history(retain, max_disk), seconds);
        assert_any_window_agrees(&file, &blocks, seconds, &windows);

        let reader = Reader::open(file.path()).unwrap();
        let query = Query {
            since: at(START + seconds / 4),
            at: at(START + seconds / 2).map(At::Time),
            ..Query::default()
        };
        let whole = reader.profile(&Query { with_history: true, ..query.clone() }).unwrap();
        assert_agrees(&whole, &blocks);
        let mut excerpt = NamedTempFile::new().unwrap();
        std::io::copy(&mut reader.recording(&query).unwrap(), &mut excerpt).unwrap();
        let copied = Reader::open(excerpt.path()).unwrap().profile(&Query::default()).unwrap();
        assert_eq!(copied.total(), whole.total());
    }
}

/// An update of a live trace, in which a new stack allocates `weight` and the heap then holds as much.
fn allocation(stack: u32, tick: Tick, weight: Weight) -> Update {
    let mut update = update(1, "p", tick, false);
    update.stacks.push((StackId(stack), Stack::default()));
    update.changes.push((Account::Heap, Change::allocated(StackId(stack), tick, weight)));
    let levels = &mut update.point.as_mut().unwrap().levels;
    (levels.heap_bytes, levels.heap_objects) = (weight.bytes, weight.objects);
    update
}

#[test]
fn a_view_does_not_see_what_is_written_between_its_queries() {
    let file = NamedTempFile::new().unwrap();
    let mut writer = Writer::open(file.path(), history(86_400, 1 << 30)).unwrap();
    writer.append(&[allocation(0, START, Weight::exact(100, 1))]).unwrap();
    let reader = Reader::beside_writer(file.path()).unwrap();
    let total = |source: &dyn Source| source.profile(&Query::default()).unwrap().total();

    let view = View::new(&reader).unwrap();
    assert_eq!(total(&view), 100);
    writer.append(&[allocation(1, START, Weight::exact(50, 1))]).unwrap();
    assert_eq!(total(&view), 100);
    drop(view);
    assert_eq!(total(&reader), 150);
}

#[test]
fn a_window_from_a_traces_printed_start_holds_all_of_it_and_the_next_only_its_own() {
    let file = NamedTempFile::new().unwrap();
    let mut writer = Writer::open(file.path(), Purpose::Recording).unwrap();
    for (stack, tick) in [(0, START), (1, START + 1)] {
        let mut update = allocation(stack, tick, Weight::exact(100, 1));
        update.trace.started_ms = start_of(START + 1) + 5;
        writer.append(&[update]).unwrap();
    }
    let reader = Reader::beside_writer(file.path()).unwrap();
    let total = |since| reader.profile(&Query { since, ..Query::default() }).unwrap().total();
    let started = reader.status(&Filter::default()).unwrap()[0].trace.started_ms;
    assert_eq!([total(Some(Time::Absolute(started))), total(at(START + 1))], [200, 100]);
}

#[test]
fn the_four_columns_of_pprof_share_the_peak_of_the_chosen_metric() {
    let file = NamedTempFile::new().unwrap();
    let mut writer = Writer::open(file.path(), history(86_400, 1 << 30)).unwrap();
    // The bytes peak in the first second, and the objects in the next.
    writer.append(&[allocation(0, START, Weight::exact(1000, 1))]).unwrap();
    writer.append(&[allocation(1, START + 1, Weight::exact(50, 5))]).unwrap();
    let query = Query { at: Some(At::Peak), ..Query::default() };
    let reader = Reader::beside_writer(file.path()).unwrap();
    let pprof = Pprof::of(&Selection { query, ..Selection::default() }, &reader).unwrap();
    let totals: Vec<_> = pprof.columns.iter().map(Profile::total).collect();
    assert_eq!(totals, [1, 1000, 1, 1000]);
}

/// Traces 1 and 2 are lives of `a` that have ended, 3 is `b`, ended, and 4 is `a`, still open.
fn four_traces(purpose: Purpose) -> (NamedTempFile, Writer) {
    let file = NamedTempFile::new().unwrap();
    let mut writer = Writer::open(file.path(), purpose).unwrap();
    for (id, name, heap_bytes) in [(1, "a", 9), (2, "a", 9), (3, "b", 5), (4, "a", 1)] {
        let mut update = update(id, name, START + id * 10, id != 4);
        update.point.as_mut().unwrap().levels.heap_bytes = heap_bytes;
        writer.append(&[update]).unwrap();
    }
    (file, writer)
}

fn covered(reader: &Reader, query: Query) -> Vec<u32> {
    reader.profile(&query).unwrap().traces.iter().map(|trace| trace.id.0).collect()
}

#[test]
fn a_trace_left_open_ends_as_lost_and_old_traces_are_deleted() {
    let (file, writer) = four_traces(history(15, 1 << 30));
    drop(writer);
    let left = Reader::open(file.path()).unwrap().status(&Filter::default()).unwrap();
    let ends: Vec<_> = left
        .iter()
        .map(|summary| (summary.trace.id.0, summary.trace.end.unwrap().reason))
        .collect();
    assert_eq!(ends, [(3, EndReason::Detached), (4, EndReason::Lost)]);
    assert_eq!(
        Writer::open(file.path(), Purpose::Recording).unwrap().next_trace_id().unwrap(),
        TraceId(5)
    );
}

#[test]
fn a_second_writer_a_foreign_file_and_a_newer_format_are_refused() {
    let message = |result: crate::Result<Writer>| result.err().unwrap().to_string();
    let (file, writer) = four_traces(Purpose::Recording);
    assert!(message(Writer::open(file.path(), Purpose::Recording)).contains("another memtraced"));
    writer.close().unwrap();
    rusqlite::Connection::open(file.path())
        .unwrap()
        .pragma_update(None, "user_version", 99)
        .unwrap();
    assert!(message(Writer::open(file.path(), Purpose::Recording)).contains("format version 99"));
    std::fs::write(file.path(), "some other program's file").unwrap();
    assert!(message(Writer::open(file.path(), Purpose::Recording)).contains("header is not"));
    assert!(
        Reader::open(file.path())
            .is_err_and(|error| error.to_string().contains("not a memtrace recording"))
    );
}

#[test]
fn for_want_of_room_a_killed_trace_is_deleted_last() {
    let file = NamedTempFile::new().unwrap();
    let mut writer = Writer::open(file.path(), history(86_400, 400_000)).unwrap();
    for id in 1..=3 {
        let mut update = update(id, "p", START + id * 100, true);
        update.locations.push((
            LocationId(0),
            Location { library: "x".repeat(100_000), ..Location::default() },
        ));
        if id == 1 {
            update.trace.end.as_mut().unwrap().reason = EndReason::OomKilled;
        }
        writer.append(&[update]).unwrap();
    }
    let left = Reader::beside_writer(file.path()).unwrap().status(&Filter::default()).unwrap();
    assert_eq!(left.iter().map(|summary| summary.trace.id.0).collect::<Vec<_>>(), [1, 3]);
}
