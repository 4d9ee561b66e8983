//! A meter sees every kind of answer, and changes none that it lets through.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tempfile::NamedTempFile;

use super::*;
use crate::record::{Account, Change, Location, LocationId, Stack, StackId, Update, Weight};
use crate::render::pprof::Pprof;
use crate::store::{Purpose, Reader, Writer};
use crate::time::Tick;
use crate::trace::{Point, Trace};
use crate::{Error, Result};

const SECONDS: u32 = 100;

/// The bytes that are left.
struct Allowance(AtomicUsize);

impl Meter for Allowance {
    fn take(&self, bytes: usize) -> Result<()> {
        let taken = self.0.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(bytes));
        taken.map(drop).map_err(|_| Error::Invalid("too large".to_owned()))
    }

    fn give_back(&self, bytes: usize) {
        self.0.fetch_add(bytes, SeqCst);
    }
}

/// A recording with a new stack in each second. Their IDs lie far apart, so that history takes
/// several passes.
fn recording() -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    let mut writer = Writer::open(file.path(), Purpose::Recording).unwrap();
    for second in 0..SECONDS {
        let (tick, id) = (Tick(1_700_000_000) + second, StackId(second << 13));
        let weight = Weight::exact(u64::from(second % 7) + 1, 1);
        let locations = (0..=second).map(LocationId).collect();
        let update = Update {
            trace: Trace { allocators: vec!["glibc".to_owned()], ..Trace::default() },
            point: Some(Point { start: tick, end: tick + 1, ..Point::default() }),
            locations: vec![(LocationId(second), Location::anonymous(second.into()))],
            stacks: vec![(id, Stack { locations, cut: None })],
            changes: vec![(Account::Heap, Change::allocated(id, tick, weight))],
        };
        writer.append(&[update]).unwrap();
    }
    writer.close().unwrap();
    file
}

fn metered(file: &NamedTempFile, bytes: usize) -> Reader {
    Reader::open(file.path()).unwrap().with_meter(Arc::new(Allowance(bytes.into())))
}

#[test]
fn history_is_the_same_in_several_passes_as_in_one() {
    let (file, query) = (recording(), Query { with_history: true, ..Query::default() });
    let whole = Reader::open(file.path()).unwrap().profile(&query).unwrap();
    assert_eq!(whole.samples.len(), SECONDS as usize);
    assert_eq!(metered(&file, 1 << 20).profile(&query).unwrap(), whole);
}

#[test]
fn pprof_is_the_same_from_packed_columns() {
    let file = recording();
    let reader = metered(&file, 1 << 20);
    let [focus, ignore] = ["0x10$", "0x20$"].map(|pattern| pattern.parse().ok());
    let selection = Selection { focus, ignore, ..Selection::default() };
    let plain = Pprof::of(&selection, &reader).unwrap();
    assert_eq!(plain.main().samples.len(), 0x10);
    let columns = selection.packed_profiles(&View::new(&reader).unwrap()).unwrap();
    let packed = Pprof::compress_packed(columns, plain.default, &mut reader.charge(0).unwrap());
    assert_eq!(packed.unwrap(), plain.compressed());
}

#[test]
fn every_kind_of_answer_ends_when_the_meter_refuses() {
    let (file, query) = (recording(), Query::default());
    let with_history = Query { with_history: true, ..Query::default() };
    // This is enough for the list of traces, with which every query begins.
    let reader = || metered(&file, 4 << 10);
    assert_eq!(reader().status(&Filter::default()).unwrap().len(), 1);
    for outcome in [
        metered(&file, 100).status(&Filter::default()).map(drop),
        reader().profile(&query).map(drop),
        reader().profile(&with_history).map(drop),
        reader().heap_profiles(&query).map(drop),
        reader().timelines(&query).map(drop),
        reader().recording(&query).map(drop),
    ] {
        assert!(matches!(outcome, Err(Error::Invalid(_))), "{outcome:?}");
    }
}
