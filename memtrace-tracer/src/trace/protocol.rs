//! What a trace is told, and what it reports.

use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Instant;

use memtrace_binary::Binary;
use memtrace_common::ledger::{Clock, StackHash};
use memtrace_profile::time::Tick;
use memtrace_profile::trace::End;

use super::library::Library;
use crate::govern::BlockCapacity;
use crate::kernel::{Counters, Skips, TraceEvent, TraceSlot};
use crate::model::{AttachFailure, Notice, Pid, Policy, RawChange, RawUpdate, Start, TraceFacts};
use crate::target::Hold;

/// What a new trace is to be.
pub(crate) struct Assignment {
    pub(crate) pid: Pid,
    pub(crate) policy: Policy,
    pub(crate) start: Start,
    pub(crate) slot: Arc<TraceSlot>,
    /// A launched process stands still until this is dropped.
    pub(crate) hold: Option<Hold>,
    /// The tick that the kernel is filling.
    pub(crate) tick: Tick,
}

pub(crate) enum Input {
    Event(TraceEvent),
    Turn(Turn, Box<Gathering>),
    Hold(Hold),
    /// The thread that scopes the probes has exited, and others remain.
    LinkThreadExited,
    SetPolicy(Policy),
    /// Naming has found that the allocator maps memory through these stacks.
    AllocatorStacks(Vec<StackHash>),
    Warn(Notice),
    Examine(Sender<Findings>),
    Survey(Sender<TraceFacts>),
    /// The trace ends. The engine stopped its recording just after the instant given.
    End(End, Instant),
}

/// What a trace can tell `memtrace doctor`.
pub(crate) struct Findings {
    pub(crate) pid: Pid,
    pub(crate) binaries: Vec<Arc<Binary>>,
    /// Why the process could not move to a gate now.
    pub(crate) gate_refusal: Option<String>,
}

/// The kernel's maps of changes have been turned over. Every event from before has been delivered.
#[derive(Clone, Copy)]
pub(crate) struct Turn {
    /// Turns are numbered in order, since one tick may have several.
    pub(crate) number: u64,
    /// The tick that has been gathered.
    pub(crate) tick: Tick,
    /// The clock that the programs have been filling since.
    pub(crate) next: Clock,
    /// The programs were switched to that clock after this instant.
    pub(crate) began: Instant,
    /// All of the changes that come with this turn were made before this instant.
    pub(crate) finished: Instant,
    /// A turn that ends a whole second has this, and one that is made for a query does not.
    pub(crate) capacity: Option<BlockCapacity>,
    pub(crate) skips: Skips,
}

/// What a turn has gathered for one trace.
pub(crate) struct Gathering {
    pub(crate) changes: Vec<RawChange>,
    pub(crate) counters: Counters,
    /// The process was all but idle, and the turn has been left to wait for a later one. The process as it
    /// is by then says nothing of this turn.
    pub(crate) is_deferred: bool,
    /// The serial number of the last mapping of code before the turn. Every report up to that one has
    /// been delivered, unless it was lost.
    pub(crate) code_mapped: u64,
}

pub(crate) enum Report {
    Attached {
        name: String,
        has_gate: bool,
    },
    AttachFailed(AttachFailure),
    /// These libraries have direct probes now, whose breakpoints a child would inherit.
    Breakpoints(Vec<Arc<Library>>),
    /// The trace has ended, and no longer acts on its process.
    LetGo,
    /// The answer to the turn with this number.
    Update(u64, Box<RawUpdate>),
}
