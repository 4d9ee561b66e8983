//! Who may use how much of the ring buffer of events, which all traces share.

use aya_ebpf::bindings::BPF_RB_AVAIL_DATA;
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

#[inline(always)]
pub(crate) fn has_room(share: Share) -> bool {
    // SAFETY: `EVENTS` is a ring buffer.
    let used = unsafe { bpf_ringbuf_query(context_pointer(&EVENTS), BPF_RB_AVAIL_DATA.into()) };
    used < RING_BYTES as u64 / 8 * share as u64
}

/// Whether the ring has room for an event, and userspace has room for more of this trace's.
#[inline(always)]
pub(crate) fn admits(trace: Trace, share: Share) -> bool {
    trace.state.congested.get() == 0 && has_room(share)
}
