//! Writes a day of history for the benchmark: `day FILE STACKS`. In each second a twentieth of the
//! stacks allocate, with lifetimes from an instant to an hour. One stack in a thousand leaks.
//!
//! Each period is written whole, as merging would have left it. Tick by tick would take half an hour.

use std::collections::BTreeMap;
use std::error::Error;
use std::fs::File;
use std::time::Duration;

use memtrace_profile::record::{
    Account, Change, Function, Location, LocationId, Stack, StackId, Update, Weight,
};
use memtrace_profile::store::{Purpose, Retention, Writer};
use memtrace_profile::time::{self, Tick, period_of, start_of};
use memtrace_profile::trace::{Flows, Point, Trace, TraceId};

const DAY: u32 = 86_400;
const LIFETIMES: [u32; 8] = [1, 1, 1, 1, 10, 60, 600, 3600];
const DEPTH: u32 = 24;

/// Stacks that share their outer frames, as real ones do.
fn name_stacks(update: &mut Update, count: u32) {
    for id in 0..count {
        let function = Function {
            name: format!("module::function_{id}"),
            file: Some("source.cc".to_owned()),
            line: Some(id),
        };
        update
            .locations
            .push((LocationId(id), Location { functions: vec![function], ..Location::default() }));
        let callers = (1..DEPTH)
            .rev()
            .map(|up| LocationId((id >> up.div_ceil(2)).wrapping_mul(31 + up) % count));
        update.stacks.push((
            StackId(id),
            Stack { locations: callers.chain([LocationId(id)]).collect(), cut: None },
        ));
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().collect();
    let [_, path, stacks] = &arguments[..] else { return Err("usage: day FILE STACKS".into()) };
    let stacks: u32 = stacks.parse()?;
    File::create(path)?;
    let retention =
        Retention { retain: Duration::from_secs(2 * u64::from(DAY)), max_disk: u64::MAX };
    let mut writer = Writer::open(path.as_ref(), Purpose::History(retention))?;

    let end = time::tick_of(time::now());
    let mut start = end - DAY;
    let trace = Trace {
        id: TraceId::FIRST,
        name: "day".to_owned(),
        started_ms: start_of(start),
        allocators: vec!["glibc".to_owned()],
        ..Trace::default()
    };
    let period = |tick| period_of(tick, end - 1);
    let (mut random, mut deaths) =
        (fastrand::Rng::with_seed(1), BTreeMap::<Tick, Vec<Change>>::new());
    let mut update = Update::default();
    name_stacks(&mut update, stacks);
    while start < end {
        let ticks = start..period(start).0 + period(start).1;
        let seconds = ticks.end.since(start);
        // The periods in which its blocks may be freed, and for each second from here on, which that is in.
        let mut periods: Vec<Tick> =
            (0..seconds + LIFETIMES[7]).map(|second| period(start + second).0.max(start)).collect();
        let ranks: Vec<usize> = periods
            .chunk_by(PartialEq::eq)
            .enumerate()
            .flat_map(|(rank, ticks)| vec![rank; ticks.len()])
            .collect();
        periods.dedup();
        for stack in (0..stacks).map(StackId) {
            let (mut allocated, mut own) = (Weight::default(), BTreeMap::<usize, Weight>::new());
            let mut offset = random.u32(..20);
            while offset < seconds {
                let weight = Weight::exact(16 + u64::from(random.u32(..4000)), 1);
                allocated += weight;
                if !stack.0.is_multiple_of(1000) {
                    let longest = LIFETIMES[random.u32(..8) as usize];
                    *own.entry(ranks[(offset + random.u32(..longest)) as usize]).or_default() +=
                        weight;
                }
                offset += 1 + random.u32(..39);
            }
            update.changes.extend(
                (allocated.objects > 0)
                    .then_some((Account::Heap, Change::allocated(stack, start, allocated))),
            );
            for (rank, weight) in own {
                deaths.entry(periods[rank]).or_default().push(Change::freed(stack, start, weight));
            }
        }
        update.changes.extend(
            deaths.remove(&start).into_iter().flatten().map(|change| (Account::Heap, change)),
        );
        let flows = Flows { watched_ms: 1000 * u64::from(seconds), ..Flows::default() };
        let point = Some(Point { start, end: ticks.end, flows, ..Point::default() });
        writer.append(&[Update { trace: trace.clone(), point, ..std::mem::take(&mut update) }])?;
        start = ticks.end;
    }
    Ok(writer.close()?)
}
