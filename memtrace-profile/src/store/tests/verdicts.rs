//! What is left for a leak verdict when the disk is full, and when frees were lost.

use super::*;
use crate::analysis::leaks::{Extent, Leaks};
use crate::record::Function;
use crate::trace::{Loss, Pod};

const LEAKING: u32 = 100;

/// One second of a process in which stack 0 leaks 1000 bytes, and `busy_stacks` free all that they
/// allocate.
fn leaking(second: u32, busy_stacks: u32) -> Update {
    let tick = START + 1000 + second;
    let mut update = update(LEAKING, "server", tick, false);
    update.trace.started_ms = start_of(START + 1000);
    update.point.as_mut().unwrap().flows.watched_ms = 1000;
    if second == 0 {
        let functions = vec![Function { name: "remember".into(), ..Function::default() }];
        update.locations.push((LocationId(0), Location { functions, ..Location::default() }));
        let stack = Stack { locations: vec![LocationId(0)], cut: None };
        update.stacks.extend((0..=busy_stacks).map(|id| (StackId(id), stack.clone())));
    }
    let weight = Weight::exact(1000, 1);
    update.changes.extend((0..=busy_stacks).map(|id| {
        let freed = if id == 0 { Weight::default() } else { weight };
        (Account::Heap, Change { stack: StackId(id), born: tick, allocated: weight, freed })
    }));
    update
}

fn leaks(file: &NamedTempFile) -> Leaks {
    Leaks::find(&Selection::default(), Extent::Metric, &Reader::beside_writer(file.path()).unwrap())
        .unwrap()
}

#[test]
fn a_full_disk_keeps_each_containers_newest_kill_and_a_verdict_before_older_kills() {
    let file = NamedTempFile::new().unwrap();
    let mut writer = Writer::open(file.path(), history(86_400, 1 << 20)).unwrap();
    for (id, pod) in (1..).zip(["rare", "looping", "looping", "looping", "looping"]) {
        let mut kill = update(id, "server", START + id * 100, true);
        kill.trace.end.as_mut().unwrap().reason = EndReason::OomKilled;
        kill.trace.container = Some(format!("new at each start: {id}"));
        kill.trace.pod = Some(Pod { name: pod.into(), ..Pod::default() });
        let large = Location { library: "x".repeat(120_000), ..Location::default() };
        kill.locations.push((LocationId(0), large));
        writer.append(&[kill]).unwrap();
    }
    for second in 0..400 {
        writer.append(&[leaking(second, 400)]).unwrap();
        assert!(writer.fits_disk());
        if second >= 20 && second % 7 == 0 {
            let Leaks { suspects, notices, .. } = leaks(&file);
            let rates: Vec<_> = suspects.iter().map(|it| it.bytes_per_second.round()).collect();
            assert_eq!(rates, [1000.0], "after {second} s: {notices:?}");
        }
    }
    let left = Reader::beside_writer(file.path()).unwrap().status(&Filter::default()).unwrap();
    assert_eq!(left.iter().map(|summary| summary.trace.id.0).collect::<Vec<_>>(), [1, 5, LEAKING]);
    assert!(leaks(&file).notices[0].contains("older history has been folded"));
}

#[test]
fn a_suspect_is_named_only_if_the_losses_cannot_account_for_it() {
    // The leak is 100 blocks in as many seconds.
    for (loss, count, at_second, is_named) in [
        (Loss::Frees, 4, 90, true),
        (Loss::Frees, 50, 90, false),
        (Loss::Frees, 50, 40, false),
        (Loss::Frees, 50, 25, true),
        (Loss::ProcessEvents, 1, 90, false),
        (Loss::MappingCalls, 1000, 90, true),
    ] {
        let file = NamedTempFile::new().unwrap();
        let mut writer = Writer::open(file.path(), history(86_400, 1 << 30)).unwrap();
        for second in 0..100 {
            let mut update = leaking(second, 0);
            let losses = &mut update.point.as_mut().unwrap().flows.losses;
            losses.add(loss, if second == at_second { count } else { 0 });
            writer.append(&[update]).unwrap();
        }
        let Leaks { suspects, has_verdict, has_gaps, notices, .. } = leaks(&file);
        assert_eq!(
            (suspects.len(), has_verdict, has_gaps),
            (is_named.into(), is_named, !is_named),
            "{count} {loss:?} at {at_second} s: {notices:?}"
        );
    }
}
