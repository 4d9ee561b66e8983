//! Sums the ledger in slices of time: how each stack grew, and how old its blocks got.

use std::ops::{Range, RangeInclusive};

use super::column::{Column, positive};
use super::meter::Charge;
use super::rows::Rows;
use crate::profile::{Metric, Sample, Slice, Unit, Window};
use crate::record::{Change, StackId, VARIANCE_UNIT};
use crate::store::{Snapshot, StoredTrace};
use crate::time::Tick;
use crate::{Error, Result};

const EVEN_SLICES: u32 = 24;
/// The last of those is divided further, down to this, so that a new leak shows in a long history.
const MIN_SECONDS: u32 = 20;
/// A stack's sums take about 1 KiB. Where memory is metered, the ledger is read once for each range
/// of this many stack IDs, so that only their sums are held at a time.
const STACKS_PER_PASS: u32 = 1 << 16;

/// Each figure has a column for each slice. Changes come in the order of their stacks, so they walk
/// straight through a column.
struct Sums {
    growth: Vec<Column>,
    kept: Vec<Column>,
    kept_variance: Vec<Column>,
    freed_at_this_age: Vec<Column>,
}

impl Sums {
    /// The most that one stack takes in one slice.
    const BYTES_EACH: usize = 4 * size_of::<u64>();

    fn new(slices: usize) -> Self {
        let [growth, kept, kept_variance, freed_at_this_age] =
            std::array::repeat(vec![Column::default(); slices]);
        Self { growth, kept, kept_variance, freed_at_this_age }
    }

    /// Adds changes that happened in the slice `now`, to blocks from the slice `born`. The slice
    /// `as_old` is as old at the window's end as those blocks were then.
    fn add(
        &mut self,
        run: &[Change],
        [now, born, as_old]: [usize; 3],
        mut row_of: impl FnMut(StackId) -> usize,
    ) {
        let (growth, freed_at_this_age) =
            (&mut self.growth[now], &mut self.freed_at_this_age[as_old]);
        let (kept, kept_variance) = (&mut self.kept[born], &mut self.kept_variance[born]);
        for &Change { stack, allocated, freed, .. } in run {
            let row = row_of(stack);
            growth.add(row, allocated.bytes, freed.bytes);
            kept.add(row, allocated.bytes, freed.bytes);
            kept_variance.add(row, allocated.variance, freed.variance);
            freed_at_this_age.add(row, freed.bytes, 0);
        }
    }

    /// What a row holds at the window's end.
    fn held(&self, row: usize) -> u64 {
        positive(self.growth.iter().map(|column| column.get(row)).fold(0, u64::wrapping_add))
    }
}

/// The histories of some stacks that hold anything at the window's end.
pub(super) struct Histories {
    /// These ascend.
    stacks: Vec<StackId>,
    /// The row of each of the `stacks`.
    rows: Vec<u32>,
    /// The length of each slice in seconds.
    seconds: Vec<u32>,
    sums: Sums,
    _charge: Charge,
}

impl Histories {
    pub(super) fn stacks(&self) -> &[StackId] {
        &self.stacks
    }

    /// Gives `sample` the value, the variance and the history of the stack at this index.
    pub(super) fn fill(&self, index: usize, sample: &mut Sample) {
        let (row, mut held) = (self.rows[index] as usize, 0_u64);
        let Sums { growth, kept, kept_variance, freed_at_this_age } = &self.sums;
        sample.history.clear();
        sample.history.extend(self.seconds.iter().enumerate().map(|(slice, &seconds)| {
            held = held.wrapping_add(growth[slice].get(row));
            Slice {
                seconds,
                held: positive(held),
                kept: positive(kept[slice].get(row)),
                kept_variance: positive(kept_variance[slice].get(row)) as f64
                    * VARIANCE_UNIT as f64,
                freed_at_this_age: freed_at_this_age[slice].get(row),
            }
        }));
        sample.value = positive(held);
        sample.variance = sample.history.iter().map(|slice| slice.kept_variance).sum();
    }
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

/// Visits the histories of the stacks that hold anything at the window's end, lowest IDs first.
pub(super) fn each_pass(
    store: &Snapshot<'_>,
    stored: &StoredTrace,
    window: Window,
    metric: Metric,
    mut visit: impl FnMut(&Histories) -> Result<()>,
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
        let histories;
        (histories, next) = pass(store, stored, window, metric, stacks)?;
        visit(&histories)?;
    }
    Ok(())
}

/// Returns the histories of those among `stacks`, and the first stack after these that has changes.
fn pass(
    store: &Snapshot<'_>,
    stored: &StoredTrace,
    window: Window,
    metric: Metric,
    stacks: RangeInclusive<StackId>,
) -> Result<(Histories, Option<StackId>)> {
    // The baseline has no ages, and counts as part of the first slice.
    let start = window.since.max(stored.totals.start).max(stored.horizon);
    let ticks = start..window.at.min(stored.totals.end);
    let ends = ends(stored, &ticks);
    let slice_of = |tick: Tick| ends.partition_point(|&end| end <= tick).min(ends.len() - 1);

    let (first, last) = stacks.into_inner();
    let (mut rows, mut sums) = (Rows::default(), Sums::new(ends.len()));
    let (mut charge, mut charged) = (store.charge(0)?, Ok(()));
    let mut next = None::<StackId>;
    store.each_bucket(stored, metric.account(), window.since..ticks.end, |tick, run| {
        let born = run[0].born;
        // The stacks of a run ascend.
        let (run, later) = run.split_at(run.partition_point(|change| change.stack <= last));
        let run = &run[run.partition_point(|change| change.stack < first)..];
        // In a damaged store they may not, and even then each pass must begin after the last.
        let later = later.iter().map(|change| change.stack).find(|&stack| stack > last);
        next = next.into_iter().chain(later).min();
        if born >= window.until || run.is_empty() || charged.is_err() {
            return;
        }
        // History merges as it ages, so this is the least that the age can have been.
        let age = (tick + 1).since(stored.grid().period(born).end);
        let (known, slices) = (rows.len(), [tick, born, ticks.end - age - 1].map(slice_of));
        sums.add(run, slices, |stack| rows.of(stack.0.wrapping_sub(first.0)));
        if rows.len() > known {
            let row_bytes = Rows::BYTES_EACH + ends.len() * Sums::BYTES_EACH;
            charged = charge.add((rows.len() - known) * row_bytes);
        }
    })?;
    charged?;

    let holders = rows.into_ascending(|row| sums.held(row) != 0).into_iter();
    let (stacks, rows) = holders.map(|(id, row)| (StackId(id.wrapping_add(first.0)), row)).unzip();
    let starts = std::iter::once(start).chain(ends.iter().copied());
    let seconds = starts.zip(&ends).map(|(start, end)| end.since(start)).collect();
    Ok((Histories { stacks, rows, seconds, sums, _charge: charge }, next))
}
