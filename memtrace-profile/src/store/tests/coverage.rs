//! Which traces a query covers.

use super::*;

#[test]
fn a_query_covers_the_live_traces_unless_it_asks_otherwise() {
    let (file, _writer) = four_traces(history(86_400, 1 << 30));
    let reader = Reader::beside_writer(file.path()).unwrap();
    let named = |name: &str| Filter { names: vec![name.into()], ..Filter::default() };
    assert_eq!(covered(&reader, Query::default()), [4]);
    assert_eq!(covered(&reader, Query { previous: true, ..Query::default() }), [2, 3]);
    assert_eq!(covered(&reader, Query { filter: named("b*"), ..Query::default() }), [3]);
    assert_eq!(
        covered(&reader, Query { at: at(START + 11).map(At::Time), ..Query::default() }),
        [1]
    );
    let by_id = Filter { trace: Some(TraceId(2)), ..Filter::default() };
    assert_eq!(covered(&reader, Query { filter: by_id, ..Query::default() }), [2]);

    let notices =
        reader.profile(&Query { since: at(START + 15), ..Query::default() }).unwrap().notices;
    std::assert_matches!(&notices[..], [notice] if notice.contains("--trace 2"));
}

#[test]
fn the_previous_life_is_not_mixed_with_what_was_merely_detached() {
    let file = NamedTempFile::new().unwrap();
    let mut writer = Writer::open(file.path(), history(86_400, 1 << 30)).unwrap();
    let lives = [
        ("old", EndReason::Detached),
        ("cron", EndReason::Exited { status: 0 }),
        ("web", EndReason::OomKilled),
    ];
    for ((name, reason), id) in lives.into_iter().zip(1..) {
        let mut update = update(id, name, START + 10 * id, true);
        update.trace.end.as_mut().unwrap().reason = reason;
        writer.append(&[update]).unwrap();
    }
    let (reader, previous) =
        (Reader::beside_writer(file.path()).unwrap(), Query { previous: true, ..Query::default() });
    assert_eq!(covered(&reader, previous.clone()), [2, 3]);
    assert!(
        reader
            .profile(&previous)
            .unwrap()
            .notices
            .concat()
            .contains("which was OOM-killed, use --trace 3")
    );
}

#[test]
fn a_recording_covers_all_and_peak_is_the_latest_largest() {
    let (file, writer) = four_traces(Purpose::Recording);
    writer.close().unwrap();
    let reader = Reader::open(file.path()).unwrap();
    assert_eq!(covered(&reader, Query::default()), [1, 2, 3, 4]);
    assert_eq!(covered(&reader, Query { at: Some(At::Peak), ..Query::default() }), [2]);
}

#[test]
fn a_window_that_no_trace_covers_says_what_is_covered() {
    let (file, writer) = four_traces(Purpose::Recording);
    writer.close().unwrap();
    for query in [
        Query { until: at(START), ..Query::default() },
        Query { since: at(START + 99), ..Query::default() },
        Query { at: at(START + 15).map(At::Time), ..Query::default() },
    ] {
        let error = Reader::open(file.path()).unwrap().profile(&query).unwrap_err();
        assert!(
            matches!(&error, Error::NotCovered(text) if text.contains("trace 3: b (pid 3)")),
            "{error}"
        );
    }
}

#[test]
fn previous_finds_the_death_behind_a_successor_that_was_let_go() {
    let file = NamedTempFile::new().unwrap();
    let mut writer = Writer::open(file.path(), history(1 << 30, 1 << 30)).unwrap();
    let mut killed = update(1, "p", START, true);
    killed.trace.end.as_mut().unwrap().reason = EndReason::OomKilled;
    writer.append(&[killed, update(2, "p", START + 60, true)]).unwrap();
    let reader = Reader::beside_writer(file.path()).unwrap();
    assert_eq!(
        [true, false].map(|previous| covered(&reader, Query { previous, ..Query::default() })),
        [[1], [2]]
    );
}

#[test]
fn workers_that_end_together_are_all_covered() {
    let file = NamedTempFile::new().unwrap();
    let mut writer = Writer::open(file.path(), history(86_400, 1 << 30)).unwrap();
    writer.append(&[update(1, "worker", START, true), update(2, "worker", START, true)]).unwrap();
    assert_eq!(covered(&Reader::beside_writer(file.path()).unwrap(), Query::default()), [1, 2]);
}
