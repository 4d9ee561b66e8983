//! Keeps the live blocks and the tick's changes in step.

use memtrace_common::ledger::{Block, Clock, HeapId, StackHash, round_birth};
use memtrace_common::sampling::{MAX_INTERVAL, MIN_INTERVAL, RawWeight};
use memtrace_common::trace::Swing;

use super::table::{insert, take};
use crate::changes;
use crate::maps::clock;
use crate::trace::Trace;

/// How many samples are taken at each interval while it is doubling.
const SAMPLES_PER_DOUBLING: u64 = 128;

#[inline(always)]
pub(super) fn allocate(
    trace: Trace,
    address: u64,
    heap: HeapId,
    stack: StackHash,
    weight: RawWeight,
) {
    // A block still listed here was freed in some way that no probe saw.
    free(trace, address);
    if record(trace, address, heap, stack, weight).is_none() {
        trace.state.losses.allocations.add(1);
    }
    spend_credit(trace);
}

#[inline(always)]
fn record(
    trace: Trace,
    address: u64,
    heap: HeapId,
    stack: StackHash,
    weight: RawWeight,
) -> Option<()> {
    if trace.state.blocks.get() >= trace.state.quota.get() || trace.state.congested.get() != 0 {
        return None;
    }
    let clock = clock()?;
    insert(trace, address, &Block { stack, weight, born: clock.second(), heap })?;
    if !changes::note(trace, clock, (stack, clock.second()), &weight, false) {
        take(trace, address);
        return None;
    }
    let [bytes, objects] = &trace.state.swings[clock.side()];
    bytes.net.add(weight.bytes);
    objects.net.add(weight.objects);
    Some(())
}

/// Marks the tick as one whose figures are estimates.
#[inline(always)]
pub(super) fn note_interval(Trace { state, .. }: Trace, interval: u64) {
    if interval > state.widest_interval.get() {
        state.widest_interval.set(interval);
    }
}

/// Raises the interval at once when a burst uses up the credit that userspace grants each tick.
#[inline(always)]
fn spend_credit(Trace { state, .. }: Trace) {
    state.samples.add(1);
    if state.adaptive.get() != 0 && state.credit.subtract(1) as i64 <= 0 {
        state.credit.add(SAMPLES_PER_DOUBLING);
        state.interval.set((state.interval.get() * 2).clamp(MIN_INTERVAL, MAX_INTERVAL));
    }
}

#[inline(always)]
pub(super) fn free(trace: Trace, address: u64) {
    if let Some(block) = take(trace, address) {
        release(trace, &block);
    }
}

#[inline(always)]
pub(super) fn put_back(trace: Trace, address: u64, block: &Block) {
    if insert(trace, address, block).is_none() {
        // Its free could not be seen, and it would pass for a leak.
        release(trace, block);
        trace.state.losses.allocations.add(1);
    }
}

#[inline(always)]
pub(super) fn release(trace: Trace, block: &Block) {
    let is_noted = clock().is_some_and(|clock| {
        let [bytes, objects] = &trace.state.swings[clock.side()];
        lower(bytes, block.weight.bytes);
        lower(objects, block.weight.objects);
        let born = round_birth(block.born, clock.second());
        changes::note(trace, clock, (block.stack, born), &block.weight, true)
    });
    if !is_noted {
        trace.state.losses.frees.add(1);
    }
}

/// Every peak ends with a free, so this is the place to notice one that is over within the tick.
#[inline(always)]
fn lower(swing: &Swing, amount: u64) {
    let before = swing.net.subtract(amount).wrapping_add(amount);
    if before as i64 > swing.high.get() as i64 {
        swing.high.set(before);
    }
}

/// Notes the tick's peak so far, and no later one. Blocks are going that will count as held until its end.
#[inline(always)]
pub(super) fn close_peak(trace: Trace, clock: Clock) {
    for swing in &trace.state.swings[clock.side()] {
        lower(swing, 0);
        swing.net.set((i64::MIN / 2) as u64);
    }
}
