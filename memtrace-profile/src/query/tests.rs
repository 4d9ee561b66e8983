//! A meter sees every kind of answer, and changes none that it lets through.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tempfile::NamedTempFile;

use super::*;
use crate::record::{
    Account, Change, Function, Location, LocationId, Stack, StackId, Update, Weight,
};
use crate::render::pprof::Pprof;
use crate::store::{Purpose, Reader, Writer};
use crate::time::Tick;
use crate::trace::{Point, Trace, TraceId};
use crate::{Error, Result};

const SECONDS: u32 = 100;

/// The bytes that are left.
struct Allowance(AtomicUsize);

impl Meter for Allowance {
    fn take(&self, bytes: usize) -> Result<()> {
        let taken = self.0.try_update(SeqCst, SeqCst, |left| left.checked_sub(bytes));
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
fn a_sifted_profile_lacks_only_the_histories_that_are_not_wanted() {
    let (file, query) = (recording(), Query { with_history: true, ..Query::default() });
    let reader = Reader::open(file.path()).unwrap();
    let mut expected = reader.profile(&query).unwrap();
    expected.samples.iter_mut().filter(|it| it.value != 7).for_each(|it| it.history.clear());
    let sifted = reader.sifted_profile(&query, |history| history.iter().any(|it| it.held == 7));
    assert_eq!(sifted.unwrap(), expected);
}

/// A recording of 1,000 stacks, which use their locations in descending order. The location of each
/// stack has a function inlined, and the locations 0 and 1 are the same frame.
fn inlined() -> NamedTempFile {
    let function = |name: String| Function { name, ..Function::default() };
    let location = |id: u32| {
        let names = match id {
            0 | 1 => vec!["main".to_owned()],
            _ => vec![format!("outer{id}"), format!("inner{id}")],
        };
        Location { functions: names.into_iter().map(function).collect(), ..Location::default() }
    };
    let stack =
        |id: u32| Stack { locations: [id % 2, 1001 - id].map(LocationId).into(), cut: None };
    let tick = Tick(1_700_000_000);
    let change = |id| Change::allocated(StackId(id), tick, Weight::exact(1, 1));
    let update = Update {
        trace: Trace { allocators: vec!["glibc".to_owned()], ..Trace::default() },
        point: Some(Point { start: tick, end: tick + 1, ..Point::default() }),
        locations: (0..1002).map(|id| (LocationId(id), location(id))).collect(),
        stacks: (0..1000).map(|id| (StackId(id), stack(id))).collect(),
        changes: (0..1000).map(|id| (Account::Heap, change(id))).collect(),
    };
    let file = NamedTempFile::new().unwrap();
    let mut writer = Writer::open(file.path(), Purpose::Recording).unwrap();
    writer.append(&[update]).unwrap();
    writer.close().unwrap();
    file
}

#[test]
fn frames_are_numbered_as_the_stacks_first_use_them_in_batches_or_all_at_once() {
    let (file, query) = (inlined(), Query::default());
    let profile = Reader::open(file.path()).unwrap().profile(&query).unwrap();
    assert_eq!(profile.frames.len(), 2001);
    for (id, sample) in (0..).zip(&profile.samples) {
        assert_eq!(sample.frames, [0, 2 * id + 1, 2 * id + 2]);
        assert_eq!(
            profile.names_of(sample).join(" "),
            format!("main outer{0} inner{0}", 1001 - id)
        );
    }
    let reader = metered(&file, 1 << 20);
    assert_eq!(View::new(&reader).unwrap().packed_profile(&query).unwrap().unpack(), profile);
}

#[test]
fn a_packed_profile_is_charged_for_its_frames_until_it_is_dropped() {
    let (file, allowance) = (inlined(), Arc::new(Allowance((1 << 20).into())));
    let reader = Reader::open(file.path()).unwrap().with_meter(allowance.clone());
    let profile = View::new(&reader).unwrap().packed_profile(&Query::default()).unwrap();
    let frames: usize = profile.header().frames.iter().map(packed::frame_bytes).sum();
    let samples = 1000 * packed::PackedSamples::BYTES_EACH;
    let left = allowance.0.load(SeqCst);
    drop(profile);
    let returned = allowance.0.load(SeqCst) - left;
    // Each stack's numbers take four to six bytes.
    assert!((4000..=6000).contains(&(returned - frames - samples)), "{returned}");
}

#[test]
fn stacks_are_named_in_the_order_in_which_they_were_asked_for() {
    let (file, mut names) = (inlined(), Names::default());
    let reader = Reader::open(file.path()).unwrap();
    let stacks = names.stacks(&reader, TraceId::default(), &[900, 3, 40].map(StackId)).unwrap();
    let frames = names.take_new_frames();
    let innermost = stacks.iter().map(|(stack, _)| frames[stack[2] as usize].name());
    assert_eq!(Vec::from_iter(innermost), ["inner101", "inner998", "inner961"]);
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
        std::assert_matches!(outcome, Err(Error::Invalid(_)));
    }
}
