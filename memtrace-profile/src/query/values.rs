//! Sums the ledger into one value for each stack.

use super::column::{Column, positive};
use super::rows::Rows;
use crate::Result;
use crate::profile::{Metric, Window};
use crate::record::{StackId, VARIANCE_UNIT, Weight};
use crate::store::{Snapshot, StoredTrace};

/// A value, and its variance.
pub(super) type Estimate = (u64, f64);

/// What a row takes with its two sums, and with their copies once the stacks are put in order.
const BYTES_PER_ROW: usize = Rows::BYTES_EACH + 2 * size_of::<Estimate>();

/// The stacks whose value is not zero, in the order of their IDs, and the estimate for each.
pub(super) fn of_stacks(
    store: &Snapshot<'_>,
    stored: &StoredTrace,
    window: Window,
    metric: Metric,
) -> Result<(Vec<StackId>, Vec<Estimate>)> {
    let (unit, is_outstanding) = (metric.unit(), metric.is_outstanding());
    let (mut charge, mut charged) = (store.charge(0)?, Ok(()));
    let (mut rows, mut values, mut variances) =
        (Rows::default(), Column::default(), Column::default());
    let end = if is_outstanding { window.at } else { window.until };
    store.replay(stored, metric.account(), window.since..end, |run| {
        if run[0].born >= window.until || charged.is_err() {
            return;
        }
        let known = rows.len();
        for change in run {
            let row = rows.of(change.stack.0);
            let freed = if is_outstanding { change.freed } else { Weight::default() };
            values.add(row, unit.of(change.allocated), unit.of(freed));
            variances.add(row, change.allocated.variance, freed.variance);
        }
        if rows.len() > known {
            charged = charge.add((rows.len() - known) * BYTES_PER_ROW);
        }
    })?;
    charged?;
    let value = |row| if is_outstanding { positive(values.get(row)) } else { values.get(row) };
    let estimate = |row| (value(row), variances.get(row) as f64 * VARIANCE_UNIT as f64);
    let holders = rows.into_ascending(|row| value(row) != 0).into_iter();
    Ok(holders.map(|(id, row)| (StackId(id), estimate(row as usize))).unzip())
}
