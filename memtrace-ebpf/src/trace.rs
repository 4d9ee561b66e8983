//! Finds the trace that a probe hit or a process belongs to.

use memtrace_common::event::{Header, Kind};
use memtrace_common::trace::{Slot, TraceState};

use crate::maps::{PROCESSES, TRACES, find};
use crate::task::Task;

/// A trace that is recording.
#[derive(Clone, Copy)]
pub(crate) struct Trace {
    pub(crate) id: u64,
    pub(crate) state: &'static TraceState,
}

impl Trace {
    #[inline(always)]
    pub(crate) fn in_slot(slot: Slot) -> Option<Self> {
        let state = TRACES.get(slot.0.into())?;
        let id = state.id.get();
        (id != 0).then_some(Self { id, state })
    }

    #[inline(always)]
    pub(crate) fn of_current_process() -> Option<Self> {
        Self::in_slot(find(&PROCESSES, &Task::current_pid()?)?.slot)
    }

    #[inline(always)]
    pub(crate) fn header(self, kind: Kind) -> Header {
        Header { kind, trace: self.id as u32 }
    }
}
