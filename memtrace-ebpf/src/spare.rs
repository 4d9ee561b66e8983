//! Has a second program stand in for one that the kernel has skipped.
//!
//! `__bpf_trace_run` skips a tracepoint's program while an earlier run of it is unfinished on the same
//! CPU. From Linux 7.0 on such a run can be preempted, and so stay unfinished for milliseconds. The
//! kernel keeps that count for each program, so a spare one on the same tracepoint still runs.

use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::macros::map;
use aya_ebpf::maps::HashMap;
use memtrace_common::event::Kind;
use memtrace_common::shared::Shared;

use crate::maps::{find, on_demand};
use crate::thread::Thread;

/// For each thread, the kind of event that a first program has handled and its spare has not seen yet.
#[map]
static HANDLED: HashMap<u32, Shared> = on_demand(1 << 16);

/// Which of a tracepoint's two programs is running. The kernel runs them in this order.
#[derive(Clone, Copy)]
pub(crate) enum Runner {
    First,
    Spare,
}

impl Runner {
    /// Whether this run is the one to handle the current thread's event.
    #[inline(always)]
    pub(crate) fn claims(self, kind: Kind) -> bool {
        let thread = Thread::id();
        let handled = find(&HANDLED, &thread).or_else(|| {
            let _ = HANDLED.insert(&thread, &Shared::new(0), BPF_NOEXIST.into());
            find(&HANDLED, &thread)
        });
        match (self, handled) {
            (Self::First, Some(handled)) => {
                handled.set(kind.0.into());
                true
            }
            (Self::Spare, Some(handled)) => !handled.replace_if(kind.0.into(), 0),
            (Self::First, None) => true,
            (Self::Spare, None) => false,
        }
    }
}

#[inline(always)]
pub(crate) fn forget_thread() {
    // Most threads have no entry.
    let _ = HANDLED.remove(&Thread::id());
}
