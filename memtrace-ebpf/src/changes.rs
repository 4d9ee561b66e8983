//! Gathers a tick's changes: in a small map, then in a large one, and past that through the ring.

use aya_ebpf::bindings::BPF_NOEXIST;
use memtrace_common::event::{self, Kind};
use memtrace_common::ledger::{Change, ChangeKey, Clock, MANY_CHANGES, StackHash};
use memtrace_common::sampling::RawWeight;

use crate::maps::{CHANGES_0, CHANGES_1, EVENTS, MORE_CHANGES, SPILLED, find};
use crate::ring::{self, Share};
use crate::trace::Trace;

/// Counts an allocation or a free against a stack and a period of birth. Returns whether there was room.
#[inline(always)]
pub(crate) fn note(
    trace: Trace,
    clock: Clock,
    (stack, born): (StackHash, u32),
    weight: &RawWeight,
    is_free: bool,
) -> bool {
    let key = ChangeKey { stack, trace: trace.id as u32, born };
    if let Some(change) = entry(trace, clock, &key) {
        if is_free { &change.freed } else { &change.allocated }.add(*weight);
        return true;
    }
    // A lost free would look like a leak for ever, so frees get more of the ring.
    let has_room =
        if is_free { ring::has_room(Share::Ordinary) } else { ring::admits(trace, Share::Greedy) };
    let Some(mut record) = has_room.then(|| EVENTS.reserve::<event::Change>(0)).flatten() else {
        return false;
    };
    let header = trace.header(Kind::CHANGE);
    record.write(event::Change { header, clock, key, weight: *weight, is_free: is_free.into() });
    record.submit(ring::wake_in_time(size_of::<event::Change>()));
    true
}

#[inline(always)]
fn entry(trace: Trace, clock: Clock, key: &ChangeKey) -> Option<&'static Change> {
    // If another CPU adds the same key first, its entry is as good.
    let (spilled, only_new) = (SPILLED.get(clock.side() as u32)?, BPF_NOEXIST.into());
    if spilled.get() == 0 {
        let few = if clock.side() == 0 { &CHANGES_0 } else { &CHANGES_1 };
        let change = find(few, key).or_else(|| {
            let _ = few.insert(key, &Change::default(), only_new);
            find(few, key)
        });
        if change.is_some() {
            return change;
        }
        spilled.set(1);
    }
    let more = MORE_CHANGES.get(clock.side() as u32)?;
    // SAFETY: the reasons of `find` hold for this map too.
    let find_more = || unsafe { more.get(key) };
    find_more().or_else(|| {
        (trace.state.spills.add(1) < u64::from(MANY_CHANGES) / 4 * 3).then_some(())?;
        let _ = more.insert(key, &Change::default(), only_new);
        find_more()
    })
}
