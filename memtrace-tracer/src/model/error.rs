//! Why a process cannot be traced.

use memtrace_common::trace::MAX_TRACES;

use super::pid::Pid;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot trace pid {pid}: {failure}")]
pub struct AttachError {
    pid: Pid,
    failure: AttachFailure,
}

impl AttachError {
    pub(crate) fn new(pid: Pid, failure: AttachFailure) -> Self {
        Self { pid, failure }
    }

    /// Whether the process merely exited first, which is nobody's fault and needs no warning.
    pub fn is_gone(&self) -> bool {
        self.failure == AttachFailure::Gone
    }
}

/// Where a failure has a string, that is the cause as the system gave it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum AttachFailure {
    #[error("it has exited")]
    Gone,
    #[error("the tracer is stopping")]
    Stopping,
    #[error("cannot inspect it, which needs root or CAP_SYS_PTRACE: {0}")]
    NotPermitted(String),
    #[error("cannot open its root directory, which needs root or CAP_SYS_PTRACE: {0}")]
    NoRoot(String),
    #[error("it is a 32-bit program, and memtrace traces only those for x86-64 and arm64")]
    ForeignProgram,
    #[error(
        "{MAX_TRACES} processes are being traced already, which is memtrace's limit. Choose fewer \
         processes"
    )]
    TooManyTraces,
    #[error(
        "memtrace's table of traced processes and their descendants is full. Choose fewer \
         processes, or use --no-children"
    )]
    TooManyProcesses,
    /// The probes could not be put in place, perhaps because another memtrace has the process.
    #[error("{0}")]
    Probes(String),
}
