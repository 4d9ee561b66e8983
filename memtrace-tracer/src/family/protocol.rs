//! What the family is told, and what it asks to have done.

use memtrace_profile::trace::{EndReason, TraceId};

use crate::model::{AttachError, AttachFailure, KernelMember, Pid, Policy, ReleaseScope, Start};

/// Pairs a request with its answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct RequestId(pub(crate) u64);

#[derive(Clone, Debug)]
pub(crate) enum Event {
    /// A user or a rule wants a process traced.
    Asked {
        request: RequestId,
        pid: Pid,
        policy: Policy,
    },
    /// A user or a rule wants a process left alone from now on.
    Released {
        request: RequestId,
        pid: Pid,
        scope: ReleaseScope,
    },
    /// A launched process stands still before its first instruction.
    Held {
        pid: Pid,
        start: Start,
    },

    Forked {
        pid: Pid,
        parent: Pid,
        shares_memory: bool,
    },
    /// A process has called exec or has exited, as the reason says.
    Ended {
        pid: Pid,
        reason: EndReason,
    },
    /// A process is gone, and the kernel has reported no exit.
    Vanished(Pid),
    /// The kernel has lost events, and these are the processes that it follows now.
    Recounted(Vec<KernelMember>),

    /// [`Action::ListDescendants`] has found these, each with its parent.
    Listed {
        request: RequestId,
        descendants: Vec<(Pid, Pid)>,
    },
    Attached(TraceId),
    AttachFailed(TraceId, AttachFailure),
    /// A trace that was told to end no longer acts on its process, and has given up its claims.
    LetGo(TraceId),
    /// The last link of a trace has been closed, so its breakpoints are out of the process.
    Unlinked(TraceId),
    /// [`Action::Clean`] has finished, and says whether nothing is left in the process.
    Cleaned {
        pid: Pid,
        is_clean: bool,
    },

    /// The wall clock was set. A trace's history cannot go back, nor hold hours that never were.
    ClockStepped,
    /// The time that `Family::next_alarm` named has come.
    Alarm,
    Stop,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Action {
    /// Have the kernel report a process's forks, execs and exit.
    Register(Pid),
    Unregister(Pid),
    ListDescendants {
        request: RequestId,
        root: Pid,
    },
    Attach {
        trace: TraceId,
        pid: Pid,
        policy: Policy,
        start: Start,
    },
    SetPolicy(TraceId, Policy),
    End(TraceId, EndReason),
    /// Take any gate's patches out of a process, and the breakpoints of the trace it was forked from.
    Clean {
        pid: Pid,
        inherited: Option<TraceId>,
    },
    Answer(RequestId, Answer),
    /// Log a failure that no request is waiting for.
    Warn(AttachError),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Answer {
    Traced(Result<(), AttachError>),
    Released { was_traced: bool },
}
