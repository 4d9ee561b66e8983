//! Changes and stacks as compact bytes.

use std::cmp::Reverse;

use super::grid::Grid;
use super::numbers::{self, put, take};
use super::pieces::Pieces;
use crate::record::{Change, LocationId, StackId, Weight};
use crate::time::Tick;
use crate::{Error, Result};

/// Changes are decoded in runs of up to this many, which stay in the processor's nearest cache.
const RUN_LENGTH: usize = 256;
/// A change is a stack, a mask and up to six values.
const MAX_CHANGE_BYTES: usize = 8 * numbers::MAX_BYTES;

fn bad_number() -> Error {
    Error::damaged("a number is cut short or too large")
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

/// Visits the changes to what was allocated from `since` on. They come in runs: slices that are never
/// empty, and whose changes all have the same `born`.
pub(crate) fn decode_changes(
    mut row: Pieces<impl FnMut(&mut [u8], usize) -> Result<()>>,
    since: Tick,
    mut visit: impl FnMut(&[Change]),
) -> Result<()> {
    let mut run = Vec::new();
    while !row.is_empty() {
        let header = |bytes: &mut &[u8]| Some((Tick(take(bytes)?), take::<u32>(bytes)? as usize));
        let (born, count) = row.parse(2 * numbers::MAX_BYTES, header)?.ok_or_else(bad_number)?;
        if born < since {
            break;
        }
        let mut stack = StackId(0);
        for first in (0..count).step_by(RUN_LENGTH) {
            let length = RUN_LENGTH.min(count - first);
            run.resize(length, Change::freed(stack, born, Weight::default()));
            let decode = |bytes: &mut &[u8]| decode_run(bytes, born, stack, &mut run);
            stack = row.parse(length * MAX_CHANGE_BYTES, decode)?.ok_or_else(bad_number)?;
            visit(&run);
        }
    }
    Ok(())
}

/// Fills `run` with the changes that follow the one of `stack`, and returns the last one's stack.
fn decode_run(
    bytes: &mut &[u8],
    born: Tick,
    mut stack: StackId,
    run: &mut [Change],
) -> Option<StackId> {
    // The compiler keeps a local slice in registers, but would store `bytes` after every number.
    let mut rest = *bytes;
    for change in run {
        stack.0 = stack.0.wrapping_add(take(&mut rest)?);
        let mask: u8 = take(&mut rest)?;
        let (allocated, freed) =
            (take_weight(&mut rest, mask)?, take_weight(&mut rest, mask >> 3)?);
        *change = Change { stack, born, allocated, freed };
    }
    *bytes = rest;
    Some(stack)
}

/// The three low bits of `mask` say which of the weight's values were written.
#[inline(always)]
fn take_weight(bytes: &mut &[u8], mask: u8) -> Option<Weight> {
    Some(Weight {
        bytes: if mask & 1 == 0 { 0 } else { take(bytes)? },
        objects: if mask & 2 == 0 { 0 } else { take(bytes)? },
        variance: if mask & 4 == 0 { 0 } else { take(bytes)? },
    })
}

pub(crate) fn encode_locations(locations: &[LocationId]) -> Vec<u8> {
    let mut bytes = Vec::new();
    locations.iter().for_each(|location| put(&mut bytes, location.0));
    bytes
}

/// Replaces the contents of `locations`, so that one vector serves for many stacks.
pub(crate) fn decode_locations(mut bytes: &[u8], locations: &mut Vec<LocationId>) -> Result<()> {
    locations.clear();
    while !bytes.is_empty() {
        locations.push(LocationId(take(&mut bytes).ok_or_else(bad_number)?));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::pieces::of_slice;

    const NOW: Tick = Tick(1_800_000_000);
    const STACKS: usize = 5000;

    /// Three periods of changes in the order of their encoding, with every mask and numbers of every
    /// length. Each period is longer than a piece of a row.
    fn changes() -> Vec<Change> {
        let mut random = fastrand::Rng::with_seed(1);
        let mut value = || u64::from(random.bool()) * (random.u64(..) >> random.u32(..64));
        let mut weight = || Weight { bytes: value(), objects: value(), variance: value() };
        let keys = (0..3).flat_map(|age| (0..STACKS as u32).map(move |id| (NOW - age, id * id)));
        keys.map(|(born, id)| Change {
            stack: StackId(id),
            born,
            allocated: weight(),
            freed: weight(),
        })
        .collect()
    }

    fn encoded() -> Vec<u8> {
        encode_changes(changes(), Grid { last: NOW, horizon: Tick::MIN })
    }

    #[test]
    fn changes_come_back_in_runs_of_one_period() {
        let mut decoded = Vec::<Change>::new();
        let visit = |run: &[Change]| {
            assert!(run.iter().all(|change| change.born == run[0].born));
            decoded.extend(run);
        };
        decode_changes(of_slice(&encoded()), Tick::MIN, visit).unwrap();
        assert_eq!(decoded, changes());
    }

    #[test]
    fn the_end_of_a_row_is_not_read_if_it_is_older_than_the_window() {
        let (row, mut reached, mut decoded) = (encoded(), 0, Vec::<Change>::new());
        let read_at = |buffer: &mut [u8], offset| {
            reached = offset + buffer.len();
            buffer.copy_from_slice(&row[offset..reached]);
            Ok(())
        };
        decode_changes(Pieces::new(row.len(), read_at), NOW, |run| decoded.extend(run)).unwrap();
        assert_eq!(decoded, changes()[..STACKS]);
        assert!(reached < row.len(), "{reached}");
    }

    #[test]
    fn a_row_that_is_cut_short_is_damaged() {
        let row = encoded();
        for length in [1, 5, 1000, row.len() - 1] {
            let outcome = decode_changes(of_slice(&row[..length]), Tick::MIN, |_| {});
            std::assert_matches!(outcome, Err(Error::Damaged(_)), "{length}");
        }
    }
}
