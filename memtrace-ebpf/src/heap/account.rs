//! Keeps the live blocks, each stack's total and the tick's changes in step.

use aya_ebpf::bindings::BPF_NOEXIST;
use memtrace_common::ledger::{Block, BlockKey, Clock, HeapId, StackHash, StackKey, round_birth};
use memtrace_common::sampling::{MAX_INTERVAL, MIN_INTERVAL, RawWeight, floor_for_occupancy};
use memtrace_common::trace::Swing;

use crate::changes;
use crate::maps::{BLOCKS, FILTER, STACKS, clock, find};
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
    if let Some(outstanding) = find(&STACKS, &StackKey { trace: trace.id, stack }) {
        outstanding.add(weight);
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

/// Removes a block from the table, leaving it outstanding until it is released or put back.
#[inline(always)]
pub(super) fn take(trace: Trace, address: u64) -> Option<Block> {
    let key = BlockKey { trace: trace.id, address };
    let class = FILTER.get(key.filter_index()).filter(|class| class.get() != 0)?;
    let block = *find(&BLOCKS, &key)?;
    BLOCKS.remove(key).ok()?;
    class.subtract(1);
    follow_occupancy(trace, trace.state.blocks.subtract(1));
    Some(block)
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
    if let Some(outstanding) = find(&STACKS, &StackKey { trace: trace.id, stack: block.stack }) {
        outstanding.subtract(block.weight);
    }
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

#[inline(always)]
fn insert(trace: Trace, address: u64, block: &Block) -> Option<()> {
    let key = BlockKey { trace: trace.id, address };
    BLOCKS.insert(key, block, BPF_NOEXIST.into()).ok()?;
    FILTER.get(key.filter_index())?.add(1);
    follow_occupancy(trace, trace.state.blocks.add(1));
    Some(())
}

#[inline(always)]
fn follow_occupancy(Trace { state, .. }: Trace, blocks: u64) {
    if state.adaptive.get() != 0 {
        let floor = floor_for_occupancy(blocks, state.quota.get());
        // Every probe reads this cache line, so it is written only when it must be.
        if floor != state.floor.get() {
            state.floor.set(floor);
        }
    }
}
