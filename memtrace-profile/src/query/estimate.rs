//! Tells what an answer will take before its stacks are read, so that a refusal comes early.

use super::meter::BLOCK_OVERHEAD;
use super::packed::PackedSamples;
use super::rows::Rows;
use crate::Result;
use crate::profile::Window;
use crate::record::{Account, Change, LocationId, Stack, StackId};
use crate::store::{Snapshot, StoredTrace};
use crate::trace::TraceId;

/// The depth of about this many stacks is taken for that of all.
const PROBED_STACKS: usize = 256;

/// About how many locations the stacks have in all.
fn locations(store: &Snapshot<'_>, trace: TraceId, stacks: &[StackId]) -> Result<usize> {
    let step = stacks.len().div_ceil(PROBED_STACKS).max(1);
    let (mut probed, mut depths) = (Vec::from_iter(stacks.iter().copied().step_by(step)), 0);
    probed.sort_unstable();
    store.each_stack(trace, &probed, |_, stack| {
        depths += stack.locations.len();
        Ok(())
    })?;
    Ok(depths * step)
}

/// Fails if the meter would not grant the samples of these stacks, even without their history.
pub(super) fn check_samples(
    store: &Snapshot<'_>,
    trace: TraceId,
    stacks: &[StackId],
) -> Result<()> {
    // Reading a few stacks is as quick as estimating them.
    if store.is_metered() && stacks.len() > 16 * PROBED_STACKS {
        let bytes = stacks.len() * PackedSamples::BYTES_EACH + locations(store, trace, stacks)?;
        store.charge(bytes)?;
    }
    Ok(())
}

/// What it takes to copy a part of a trace into a recording. `Excerpt::add` holds all of that
/// part's changes, stacks and locations at once.
pub(super) fn recording_bytes(
    store: &Snapshot<'_>,
    stored: &StoredTrace,
    window: Window,
) -> Result<usize> {
    if !store.is_metered() {
        return Ok(0);
    }
    let (mut rows, mut changes) = (Rows::default(), 0);
    for account in Account::ALL {
        store.each_bucket(stored, account, window.since..window.at, |_, run| {
            if run[0].born < window.until {
                run.iter().for_each(|change| _ = rows.of(change.stack.0));
                changes += run.len();
            }
        })?;
    }
    let (trace, ids) = (stored.trace.id, Vec::from_iter(rows.ids().iter().copied().map(StackId)));
    // Each stack's locations lie in a vector with room to spare, and are then copied and sorted.
    let stacks = ids.len() * (size_of::<(StackId, Stack)>() + BLOCK_OVERHEAD)
        + 3 * size_of::<LocationId>() * locations(store, trace, &ids)?;
    Ok(changes * size_of::<Change>() + stacks + store.location_bytes(trace)?)
}
