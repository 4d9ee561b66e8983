//! Who may use how much of the ring buffer of events, which all traces share, and which events wake
//! its reader.

use aya_ebpf::bindings::{BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP};
use aya_ebpf::helpers::generated::bpf_ringbuf_query;
use memtrace_common::event::RING_BYTES;

use crate::maps::EVENTS;
use crate::task::context_pointer;
use crate::trace::Trace;

/// How many eighths of the ring may be in use when an event is sent. The more it costs to lose an
/// event, the more it gets. The last eighth is kept for forks, execs and exits.
#[derive(Clone, Copy)]
pub(crate) enum Share {
    /// Userspace makes up for a lost report of new code by reading `/proc`.
    Code = 4,
    /// The trace has filled its part of a map already.
    Greedy = 5,
    /// Without its snapshot a stack is cut, but its memory still counts.
    Snapshot = 6,
    Ordinary = 7,
}

/// The flags for an event that userspace must see at once. Left to itself, the kernel would wake nobody
/// for an event that lies behind an unread one.
pub(crate) const WAKE_NOW: u64 = BPF_RB_FORCE_WAKEUP as u64;
/// Events that can wait wake the reader each time that they have filled this much more of the ring.
const WAKE_BYTES: u64 = 128 << 10;
/// The kernel puts a header of this size before each event.
const HEADER_BYTES: u64 = 8;

#[inline(always)]
fn used_bytes() -> u64 {
    // SAFETY: `EVENTS` is a ring buffer.
    unsafe { bpf_ringbuf_query(context_pointer(&EVENTS), BPF_RB_AVAIL_DATA.into()) }
}

/// The flags for an event of this size that only the next turn needs. Waking the reader costs the
/// sender an interrupt, and the reader far more than the event does.
#[inline(always)]
pub(crate) fn wake_in_time(bytes: usize) -> u64 {
    let is_due = used_bytes() % WAKE_BYTES + HEADER_BYTES + bytes as u64 >= WAKE_BYTES;
    if is_due { WAKE_NOW } else { BPF_RB_NO_WAKEUP.into() }
}

#[inline(always)]
pub(crate) fn has_room(share: Share) -> bool {
    used_bytes() < RING_BYTES as u64 / 8 * share as u64
}

/// Whether the ring has room for an event, and userspace has room for more of this trace's.
#[inline(always)]
pub(crate) fn admits(trace: Trace, share: Share) -> bool {
    trace.state.congested.get() == 0 && has_room(share)
}

/// Sends an event that only the next turn needs. Returns whether there was room.
#[inline(always)]
pub(crate) fn send_in_time<T: 'static>(event: &T) -> bool {
    EVENTS.output::<T>(event, wake_in_time(size_of::<T>())).is_ok()
}
