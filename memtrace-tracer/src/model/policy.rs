//! How a process is to be traced, and how it stood when tracing came to it.

use std::str::FromStr;
use std::time::Instant;

use memtrace_profile::trace::Pod;

use super::mapping::TracedMapping;
use super::pid::Pid;

/// How one process is to be traced. Its children inherit this.
#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    pub budget: Budget,
    pub gate: GateUse,
    /// Whether a rule chose the process, and nobody asked for it by its ID. The rule is then left to
    /// judge its children too, and what it becomes by exec.
    pub is_selected: bool,
    pub pod: Option<Pod>,
}

impl Policy {
    /// The policy that holds once a traced process has been asked for again, under `new`.
    pub(crate) fn merged(&self, new: &Self) -> Self {
        let is_selected = self.is_selected && new.is_selected;
        let gate = match (self.gate, new.gate) {
            // Only the rule that allowed the gate can take that back.
            (old, GateUse::Never) if !is_selected => old,
            (GateUse::Always, GateUse::WhenBusy) => GateUse::Always,
            (_, gate) => gate,
        };
        let budget = if new.is_selected { self.budget } else { new.budget };
        Self { budget, gate, is_selected, pod: new.pod.clone().or_else(|| self.pod.clone()) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GateUse {
    Never,
    /// The gate goes in once the process is too busy for direct probes.
    WhenBusy,
    Always,
}

/// How much tracing may slow a process down, as a share. It is infinite for no limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Budget(pub f64);

impl Budget {
    pub const NONE: Self = Self(f64::INFINITY);
    /// The budget of a process that a user has named.
    pub const FOR_PID: Self = Self(0.25);
    pub const FOR_SELECTORS: Self = Self(0.05);
    /// Direct probes that take less than this share of the budget are never a reason to patch a process.
    pub const STRAIN_SHARE: f64 = 0.2;
}

impl FromStr for Budget {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim_end_matches('%').trim().parse::<f64>() {
            Ok(percent) if percent > 0.0 => Ok(Self(percent / 100.0)),
            _ if text == "none" => Ok(Self::NONE),
            _ => Err("expected a percentage above zero, such as 25%, or none".to_owned()),
        }
    }
}

/// What a survey needs to know of a trace.
pub(crate) struct TraceFacts {
    pub(crate) budget: Budget,
    /// The share of one core that the process can get.
    pub(crate) cores: f64,
    /// These are in the order of their addresses.
    pub(crate) mappings: Vec<TracedMapping>,
}

/// Which processes a request to stop tracing applies to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReleaseScope {
    Any,
    /// A process that someone asked for by its ID is spared.
    OnlySelected,
}

/// How a process stood when tracing came to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Start {
    Running,
    /// The process has run untraced since it was born of a fork or an exec.
    Late {
        born: Instant,
    },
    /// The process is a launched command's new child, and is held before its first instruction.
    HeldAtFork,
    /// The process is a launched command's new program, and is held before its first instruction.
    HeldAtExec,
}

impl Start {
    pub(crate) fn is_held(self) -> bool {
        matches!(self, Self::HeldAtFork | Self::HeldAtExec)
    }
}

/// A process that the kernel is following, as the kernel's own list has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct KernelMember {
    pub(crate) pid: Pid,
    /// The nearest ancestor that the tracer had registered or traced when this one was forked.
    pub(crate) ancestor: Pid,
    pub(crate) shares_memory: bool,
}
