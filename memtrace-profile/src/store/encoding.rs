//! Changes and stacks as compact bytes.

use std::cmp::Reverse;

use super::grid::Grid;
use crate::record::{Change, LocationId, StackId, Weight};
use crate::time::Tick;
use crate::{Error, Result};

fn put(bytes: &mut Vec<u8>, value: impl Into<u64>) {
    leb128::write::unsigned(bytes, value.into()).expect("a vector takes any write");
}

fn take<T: TryFrom<u64>>(bytes: &mut &[u8]) -> Result<T> {
    let value = leb128::read::unsigned(bytes).ok().and_then(|value| T::try_from(value).ok());
    value.ok_or_else(|| Error::damaged("a number is cut short or too large"))
}

/// Sums the changes by period and stack, and writes them youngest period first.
pub(crate) fn encode_changes(mut changes: Vec<Change>, grid: Grid) -> Vec<u8> {
    let mut period = Tick::MIN..Tick::MIN;
    for change in &mut changes {
        if !period.contains(&change.born) {
            period = grid.period(change.born);
        }
        change.born = period.start;
    }
    // The input is a few sorted runs, which the stable sort merges in linear time.
    changes.sort_by_key(|change| (Reverse(change.born), change.stack));
    changes.dedup_by(|next, sum| {
        let is_same = (next.born, next.stack) == (sum.born, sum.stack);
        if is_same {
            sum.allocated += next.allocated;
            sum.freed += next.freed;
        }
        is_same
    });

    let mut bytes = Vec::new();
    for period in changes.chunk_by(|a, b| a.born == b.born) {
        put(&mut bytes, period[0].born.0);
        put(&mut bytes, period.len() as u64);
        let mut previous = 0;
        for Change { stack, allocated: a, freed: f, .. } in period {
            put(&mut bytes, stack.0 - std::mem::replace(&mut previous, stack.0));
            let values = [a.bytes, a.objects, a.variance, f.bytes, f.objects, f.variance];
            bytes
                .push(values.iter().rev().fold(0, |mask, &value| mask << 1 | u8::from(value != 0)));
            values.into_iter().filter(|&value| value != 0).for_each(|value| put(&mut bytes, value));
        }
    }
    bytes
}

/// Visits the changes to what was allocated from `since` on.
pub(crate) fn decode_changes(
    mut bytes: &[u8],
    since: Tick,
    visit: &mut impl FnMut(Change),
) -> Result<()> {
    let bytes = &mut bytes;
    while !bytes.is_empty() {
        let born = Tick(take(bytes)?);
        if born < since {
            break;
        }
        let mut stack: u32 = 0;
        for _ in 0..take::<u32>(bytes)? {
            stack = stack.wrapping_add(take(bytes)?);
            let mut mask: u8 = take(bytes)?;
            let mut next = || {
                let is_present = mask & 1 != 0;
                mask >>= 1;
                if is_present { take(bytes) } else { Ok(0) }
            };
            let mut weight =
                || Result::<_>::Ok(Weight { bytes: next()?, objects: next()?, variance: next()? });
            visit(Change { stack: StackId(stack), born, allocated: weight()?, freed: weight()? });
        }
    }
    Ok(())
}

pub(crate) fn encode_locations(locations: &[LocationId]) -> Vec<u8> {
    let mut bytes = Vec::new();
    locations.iter().for_each(|location| put(&mut bytes, location.0));
    bytes
}

pub(crate) fn decode_locations(mut bytes: &[u8]) -> Result<Vec<LocationId>> {
    std::iter::from_fn(|| (!bytes.is_empty()).then(|| take(&mut bytes).map(LocationId))).collect()
}
