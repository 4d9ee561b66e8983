//! What a survey is of: one process, or one cgroup.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::text::printable;
use crate::time::UnixMs;
use crate::trace::{End, Pod, Trace, TraceId};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Subject {
    /// `None` for a cgroup.
    pub pid: Option<u32>,
    /// The trace of the process, if it has one.
    pub trace: Option<TraceId>,
    pub name: String,
    pub executable: String,
    /// The path of the cgroup, or of the process's cgroup, from the top of the memory hierarchy.
    pub cgroup: Option<String>,
    pub container: Option<String>,
    pub pod: Option<Pod>,
    /// When surveying began. After an OOM kill in a cgroup, that cgroup begins again as a new subject.
    pub started_ms: UnixMs,
    pub end: Option<End>,
}

impl Subject {
    pub fn of_trace(trace: &Trace) -> Self {
        Self {
            pid: Some(trace.pid),
            trace: Some(trace.id),
            name: trace.name.clone(),
            executable: trace.executable.clone(),
            cgroup: None,
            container: trace.container.clone(),
            pod: trace.pod.clone(),
            started_ms: trace.started_ms,
            end: trace.end,
        }
    }

    pub fn is_cgroup(&self) -> bool {
        self.pid.is_none()
    }

    /// Whether this is the cgroup that `process` was in.
    pub fn holds(&self, process: &Self) -> bool {
        let end_of = |subject: &Self| subject.end.map_or(UnixMs::MAX, |end| end.at_ms);
        // Both are noticed a moment late, so lives that merely touch do not count.
        let overlap = end_of(self)
            .min(end_of(process))
            .saturating_sub(self.started_ms.max(process.started_ms));
        self.is_cgroup() && !process.is_cgroup() && self.cgroup == process.cgroup && overlap > 0
    }

    /// The subject in the form that a [`Filter`](crate::query::Filter) tests.
    pub fn as_trace(&self) -> Trace {
        Trace {
            id: self.trace.unwrap_or_default(),
            pid: self.pid.unwrap_or_default(),
            name: self.name.clone(),
            executable: self.executable.clone(),
            container: self.container.clone(),
            pod: self.pod.clone(),
            ..Trace::default()
        }
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.pid {
            Some(_) => self.as_trace().fmt(f),
            None => f.write_str(&printable(&self.name)),
        }
    }
}
