//! Sums the ledger in slices of time: how each stack grew, and how old its blocks got.

use std::ops::{Range, RangeInclusive};

use super::rows::Rows;
use crate::profile::{Metric, Sample, Slice, Unit, Window};
use crate::record::{StackId, VARIANCE_UNIT};
use crate::store::{Snapshot, StoredTrace};
use crate::time::Tick;
use crate::{Error, Result};

const EVEN_SLICES: u32 = 24;
/// The last of those is divided further, down to this, so that a new leak shows in a long history.
const MIN_SECONDS: u32 = 20;
/// A stack's sums take about 1 KiB. Where memory is metered, the ledger is read once for each range
/// of this many stack IDs, so that only their sums are held at a time.
const STACKS_PER_PASS: u32 = 1 << 16;

/// Wrapping sums, since a free may be met before its allocation.
#[derive(Clone, Copy, Default)]
struct Sums {
    growth: u64,
    kept: u64,
    kept_variance: u64,
    freed_at_this_age: u64,
}

/// The end of each slice.
fn ends(stored: &StoredTrace, ticks: &Range<Tick>) -> Vec<Tick> {
    let span = u64::from(ticks.end.since(ticks.start));
    let even =
        (1..EVEN_SLICES).map(|slice| (span * u64::from(slice) / u64::from(EVEN_SLICES)) as u32);
    let recent = std::iter::successors(Some(span as u32 / EVEN_SLICES), |age| Some(age / 3 * 2));
    let ages = even.chain(recent.take_while(|&age| age >= MIN_SECONDS));
    let mut ends: Vec<Tick> = ages.map(|age| stored.grid().floor(ticks.end - age)).collect();
    ends.retain(|&end| end > ticks.start);
    ends.push(ticks.end);
    ends.sort_unstable();
    ends.dedup();
    ends
}

/// Visits the stacks that hold anything at the window's end, in the order of their IDs.
pub(super) fn each_stack(
    store: &Snapshot<'_>,
    stored: &StoredTrace,
    window: Window,
    metric: Metric,
    mut visit: impl FnMut(StackId, Sample) -> Result<()>,
) -> Result<()> {
    if !metric.is_outstanding() || metric.unit() != Unit::Bytes {
        let problem =
            format!("the metric {} does not measure bytes in use over time", metric.name());
        return Err(Error::Invalid(format!("{problem}. Use --metric inuse_space or mapped_space")));
    }
    let width = if store.is_metered() { STACKS_PER_PASS - 1 } else { u32::MAX };
    let mut next = Some(StackId(0));
    while let Some(first) = next {
        let stacks = first..=StackId(first.0.saturating_add(width));
        next = pass(store, stored, window, metric, stacks, &mut visit)?;
    }
    Ok(())
}

/// Visits those of them that are among `stacks`. Returns the first stack after these that has changes.
fn pass(
    store: &Snapshot<'_>,
    stored: &StoredTrace,
    window: Window,
    metric: Metric,
    stacks: RangeInclusive<StackId>,
    visit: &mut impl FnMut(StackId, Sample) -> Result<()>,
) -> Result<Option<StackId>> {
    // The baseline has no ages, and counts as part of the first slice.
    let start = window.since.max(stored.totals.start).max(stored.horizon);
    let ticks = start..window.at.min(stored.totals.end);
    let ends = ends(stored, &ticks);
    let slice_of = |tick: Tick| ends.partition_point(|&end| end <= tick).min(ends.len() - 1);

    // Changes come in the order of their stacks, so a column for each slice is walked straight through.
    let (mut rows, mut columns) = (Rows::default(), vec![Vec::<Sums>::new(); ends.len()]);
    let (mut charge, mut charged) = (store.charge(0)?, Ok(()));
    let (mut last, mut next) = (None, None::<StackId>);
    store.each_bucket(stored, metric.account(), window.since..ticks.end, |tick, change| {
        if change.stack > *stacks.end() {
            next = Some(next.map_or(change.stack, |next| next.min(change.stack)));
        }
        if change.born >= window.until || !stacks.contains(&change.stack) || charged.is_err() {
            return;
        }
        // Changes come grouped by both times.
        if last.is_none_or(|(times, _)| times != (tick, change.born)) {
            // History merges as it ages, so this is the least that the age can have been.
            let age = (tick + 1).since(stored.grid().period(change.born).end);
            let slices = [tick, change.born, ticks.end - age - 1].map(slice_of);
            last = Some(((tick, change.born), slices));
        }
        let [now, born, as_old] = last.map_or([0; 3], |(_, slices)| slices);
        let row = rows.of(change.stack, || {
            charged = charge.add(Rows::BYTES_EACH + ends.len() * size_of::<Sums>());
            columns.iter_mut().for_each(|column| column.push(Sums::default()));
        });
        let (allocated, freed) = (change.allocated, change.freed);
        let add =
            |sum: &mut u64, more: u64, less: u64| *sum = sum.wrapping_add(more).wrapping_sub(less);
        add(&mut columns[now][row].growth, allocated.bytes, freed.bytes);
        add(&mut columns[born][row].kept, allocated.bytes, freed.bytes);
        add(&mut columns[born][row].kept_variance, allocated.variance, freed.variance);
        add(&mut columns[as_old][row].freed_at_this_age, freed.bytes, 0);
    })?;
    charged?;

    let starts = std::iter::once(start).chain(ends.iter().copied());
    let seconds: Vec<u32> = starts.zip(&ends).map(|(start, end)| end.since(start)).collect();
    let mut in_order: Vec<(StackId, usize)> = rows.stacks.into_iter().zip(0..).collect();
    in_order.sort_unstable();
    for (stack, row) in in_order {
        let sample = sample(columns.iter().map(|column| column[row]), &seconds);
        if sample.value != 0 {
            visit(stack, sample)?;
        }
    }
    Ok(next)
}

fn sample(row: impl Iterator<Item = Sums>, seconds: &[u32]) -> Sample {
    let positive = |sum: u64| (sum as i64).max(0) as u64;
    let mut held = 0_u64;
    let slices = row.zip(seconds).map(|(sums, &seconds)| {
        held = held.wrapping_add(sums.growth);
        Slice {
            seconds,
            held: positive(held),
            kept: positive(sums.kept),
            kept_variance: positive(sums.kept_variance) as f64 * VARIANCE_UNIT as f64,
            freed_at_this_age: sums.freed_at_this_age,
        }
    });
    let history: Vec<Slice> = slices.collect();
    let variance = history.iter().map(|slice| slice.kept_variance).sum();
    Sample { value: positive(held), variance, history, ..Sample::default() }
}
