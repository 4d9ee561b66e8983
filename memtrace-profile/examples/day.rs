//! Writes a day of history for the benchmark: `day FILE STACKS`. In each second a twentieth of the
//! stacks allocate, with lifetimes from an instant to an hour. One stack in a thousand leaks.

use std::collections::BTreeMap;
use std::error::Error;
use std::fs::File;
use std::time::Duration;

use memtrace_profile::record::{
    Account, Change, Function, Location, LocationId, Stack, StackId, Update, Weight,
};
use memtrace_profile::store::{Purpose, Retention, Writer};
use memtrace_profile::time::{self, Tick, start_of};
use memtrace_profile::trace::{Flows, Point, Trace};

const DAY: Tick = 86_400;
const LIFETIMES: [u32; 8] = [1, 1, 1, 1, 10, 60, 600, 3600];
const DEPTH: u32 = 24;

struct Random(u64);

impl Random {
    fn below(&mut self, bound: u32) -> u32 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.0 >> 33) as u32 % bound
    }
}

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
    let start = end - DAY;
    let trace = Trace {
        id: 1,
        name: "day".to_owned(),
        started_ms: start_of(start),
        allocators: vec!["glibc".to_owned()],
        ..Trace::default()
    };
    let (mut random, mut deaths) = (Random(1), BTreeMap::<Tick, Vec<Change>>::new());
    let mut update = Update::default();
    name_stacks(&mut update, stacks);
    for tick in start..end {
        for _ in 0..stacks / 20 {
            let (stack, weight) = (
                StackId(random.below(stacks)),
                Weight::exact(16 + u64::from(random.below(4000)), 1),
            );
            update.changes.push((Account::Heap, Change::allocated(stack, tick, weight)));
            if !stack.0.is_multiple_of(1000) {
                let longest = LIFETIMES[random.below(8) as usize];
                deaths
                    .entry(tick + random.below(longest))
                    .or_default()
                    .push(Change::freed(stack, tick, weight));
            }
        }
        update.changes.extend(
            deaths.remove(&tick).into_iter().flatten().map(|change| (Account::Heap, change)),
        );
        let flows = Flows { watched_ms: 1000, ..Flows::default() };
        let point = Some(Point { start: tick, end: tick + 1, flows, ..Point::default() });
        writer.append(&[Update { trace: trace.clone(), point, ..std::mem::take(&mut update) }])?;
    }
    Ok(writer.close()?)
}
