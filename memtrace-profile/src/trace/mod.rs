//! A trace, which is one process image from attach to its end, and its figures over time.

mod id;
mod losses;

use std::fmt;

use serde::{Deserialize, Serialize};

pub use self::id::TraceId;
pub use self::losses::{Loss, Losses};
use crate::text::printable;
use crate::time::{Tick, UnixMs};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Trace {
    pub id: TraceId,
    pub pid: u32,
    pub name: String,
    pub executable: String,
    pub container: Option<String>,
    pub pod: Option<Pod>,
    pub started_ms: UnixMs,
    pub end: Option<End>,
    /// The memory that was resident when tracing began. The trace sees none of its allocations.
    pub resident_at_attach: u64,
    pub anonymous_at_attach: u64,
    pub shared_at_attach: u64,
    /// The names of the allocators whose functions are probed, or whose own profile is read.
    pub allocators: Vec<String>,
    /// How those allocators are probed, in words.
    pub probes: String,
    /// The process's runtime, if it has one, and how memtrace finds that runtime's frames.
    pub runtime: Option<String>,
    /// What every report of this trace should say.
    pub notices: Vec<String>,
    /// The process may have heap memory that the trace does not see. A notice says why.
    pub blind: bool,
}

/// Where in Kubernetes a process runs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    /// The container's name.
    pub container: String,
    /// The name of the Deployment, StatefulSet, DaemonSet, CronJob or Job; else the pod's own.
    pub workload: String,
    pub node: String,
}

impl Trace {
    /// The name of Go's own heap among the allocators. It shows what was allocated before the trace, too.
    pub const GO: &str = "Go";
    /// The name of the allocator of Python's objects, which is among them once it has a gate.
    pub const PYTHON: &str = "Python";

    pub fn has_allocator(&self, name: &str) -> bool {
        self.allocators.iter().any(|own| own == name)
    }

    pub fn is_live(&self) -> bool {
        self.end.is_none()
    }

    /// Whether it was read from heap dumps. Those tell no resident size, and do not begin with an empty heap.
    pub fn is_from_dumps(&self) -> bool {
        self.end.is_some_and(|end| end.reason == EndReason::Dumped)
    }

    /// What an exported profile says of its process.
    pub fn labels(&self) -> Vec<(&'static str, String)> {
        let mut labels = vec![("pid", self.pid.to_string()), ("process", self.name.clone())];
        labels.extend(self.container.clone().map(|id| ("container_id", id)));
        if let Some(Pod { namespace, name, container, workload, node }) = self.pod.clone() {
            labels.extend([
                ("namespace", namespace),
                ("pod", name),
                ("container", container),
                ("workload", workload),
                ("node", node),
            ]);
        }
        labels
    }
}

impl fmt::Display for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(&self.name))?;
        // Most dumps do not say which process wrote them.
        if self.pid != 0 || !self.is_from_dumps() {
            write!(f, " (pid {})", self.pid)?;
        }
        self.pod.iter().try_for_each(|pod| {
            write!(f, " in {}/{}", printable(&pod.namespace), printable(&pod.name))
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct End {
    pub at_ms: UnixMs,
    #[serde(flatten)]
    pub reason: EndReason,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "reason", rename_all = "snake_case")]
pub enum EndReason {
    Exited {
        status: i32,
    },
    Killed {
        signal: i32,
    },
    OomKilled,
    Exec,
    Detached,
    /// The tracer died, or missed the end of the process.
    Lost,
    /// The trace was read from heap dumps, and this is the last of them. No store holds such a trace.
    Dumped,
}

impl fmt::Display for EndReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exited { status } => write!(f, "exited with status {status}"),
            Self::Killed { signal } => write!(f, "was killed by signal {signal}"),
            Self::OomKilled => f.write_str("was OOM-killed"),
            Self::Exec => f.write_str("called exec"),
            Self::Detached => f.write_str("was detached"),
            Self::Lost => f.write_str("was lost track of"),
            Self::Dumped => f.write_str("was last dumped"),
        }
    }
}

/// One period of a trace. Levels are those at its end; flows are sums over it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Point {
    pub start: Tick,
    pub end: Tick,
    pub levels: Levels,
    pub flows: Flows,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Levels {
    pub heap_bytes: u64,
    pub heap_objects: u64,
    pub mapped_bytes: u64,
    pub resident_bytes: u64,
    pub anonymous_bytes: u64,
    /// The resident part of its shared memory, such as ZGC's Java heap.
    pub shared_bytes: u64,
    pub swapped_bytes: u64,
    /// The tightest limit of the process's cgroup and those above it.
    pub limit_bytes: Option<u64>,
    /// The CPU time that tracing adds, as a share of the process's own, or if it uses less, of what
    /// it could have had of one core.
    pub overhead: f64,
}

impl Levels {
    /// What the kernel cannot simply drop, whether that is resident or in swap.
    pub fn held_bytes(&self) -> u64 {
        self.anonymous_bytes.saturating_add(self.shared_bytes).saturating_add(self.swapped_bytes)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Flows {
    /// How long the process was traced.
    pub watched_ms: u64,
    /// The part of that, between bursts, in which allocations were not recorded.
    pub skipped_ms: u64,
    pub allocated_bytes: u64,
    pub probe_hits: u64,
    /// The CPU time that tracing added.
    pub overhead_ns: u64,
    /// The largest mean distance between samples, in bytes; 0 if every allocation was recorded.
    pub sample_interval: u64,
    /// The same for mapping calls, which are sampled only while they cost too much.
    pub mapping_interval: u64,
    /// The highest that these three levels were at any moment. They are 0 where an older version recorded.
    pub peak_heap_bytes: u64,
    pub peak_heap_objects: u64,
    pub peak_mapped_bytes: u64,
    pub losses: Losses,
}

impl Flows {
    pub fn add(&mut self, other: &Self) {
        self.watched_ms = self.watched_ms.saturating_add(other.watched_ms);
        self.skipped_ms = self.skipped_ms.saturating_add(other.skipped_ms);
        self.allocated_bytes = self.allocated_bytes.saturating_add(other.allocated_bytes);
        self.probe_hits = self.probe_hits.saturating_add(other.probe_hits);
        self.overhead_ns = self.overhead_ns.saturating_add(other.overhead_ns);
        self.sample_interval = self.sample_interval.max(other.sample_interval);
        self.mapping_interval = self.mapping_interval.max(other.mapping_interval);
        self.peak_heap_bytes = self.peak_heap_bytes.max(other.peak_heap_bytes);
        self.peak_heap_objects = self.peak_heap_objects.max(other.peak_heap_objects);
        self.peak_mapped_bytes = self.peak_mapped_bytes.max(other.peak_mapped_bytes);
        self.losses.merge(&other.losses);
    }
}

impl Point {
    /// Takes in the period that follows.
    pub fn extend(&mut self, later: &Self) {
        self.end = later.end;
        self.levels = later.levels.clone();
        self.flows.add(&later.flows);
    }
}

/// A trace, with its whole life as one point.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Summary {
    pub trace: Trace,
    pub totals: Point,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Timeline {
    pub trace: Trace,
    pub points: Vec<Point>,
}
