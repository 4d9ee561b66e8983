//! The container or the service that a process belongs to, as a subject of surveys.

use memtrace_profile::survey::Subject;
use memtrace_profile::time;
use memtrace_profile::trace::Pod;

use crate::target::{Cgroup, MemoryCgroup, Process};

/// Container tools show this many digits of an ID.
const SHORT_ID: usize = 12;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Unit {
    pub(super) cgroup: MemoryCgroup,
    pub(super) container: Option<String>,
    pub(super) pod: Option<Pod>,
}

impl Unit {
    /// `None` if the process is in no cgroup that accounts for memory.
    pub(super) fn of(process: &Process, cgroup: &Cgroup) -> Option<Self> {
        let container = cgroup.container();
        let cgroup = cgroup.of_memory(process)?.unit(container);
        Some(Self { cgroup, container: container.map(str::to_owned), pod: None })
    }

    /// Whether the cgroup was made for one workload, and not for whatever a user happens to run.
    pub(super) fn is_dedicated(&self) -> bool {
        self.container.is_some()
            || self.cgroup.name().ends_with(".service")
            || self.cgroup.own_limit().is_some()
    }

    pub(super) fn subject(&self) -> Subject {
        let name = match (&self.pod, &self.container) {
            (Some(pod), _) => {
                format!("container {} in {}/{}", pod.container, pod.namespace, pod.name)
            }
            (None, Some(id)) if id.len() == 64 => {
                format!("container {}", &id[..id.floor_char_boundary(SHORT_ID)])
            }
            (None, Some(id)) => format!("container {id}"),
            (None, None) if self.cgroup.name().ends_with(".service") => self.cgroup.name(),
            (None, None) => format!("cgroup {}", self.cgroup.path()),
        };
        Subject {
            name,
            cgroup: Some(self.cgroup.path()),
            container: self.container.clone(),
            pod: self.pod.clone(),
            started_ms: time::now(),
            ..Subject::default()
        }
    }
}
