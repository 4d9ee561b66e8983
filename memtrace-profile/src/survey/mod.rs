//! A survey: where the memory of a process or a cgroup was at one moment, as read from outside.
//!
//! The ledger knows only what was allocated while it watched. A survey starts from what the kernel
//! charges, so it covers everything, and shows what has no known owner as unexplained.

pub mod heap;
mod kind;
mod part;
pub mod reach;
mod subject;

use serde::{Deserialize, Serialize};

use self::heap::Heap;
pub use self::kind::Kind;
pub use self::part::{Part, Row};
pub use self::subject::Subject;
use crate::time::UnixMs;
use crate::trace::{Point, Timeline};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Survey {
    pub at_ms: UnixMs,
    pub root: Part,
    /// The figures of the cgroup that is the root, or that the root is in.
    pub usage: Option<Usage>,
    /// For a process, its anonymous memory with each page divided among those that share it.
    pub share_bytes: u64,
    /// What could not be read, and why.
    pub notices: Vec<String>,
    /// What is in the heap, if this survey is the scan of `memtrace heap`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub heap: Option<Heap>,
}

/// How full a cgroup is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Usage {
    /// All that the kernel charges to it.
    pub bytes: u64,
    /// The charge less the inactive page cache. `kubectl top` and the kubelet's evictions go by this.
    pub working_set_bytes: u64,
    /// The part of the charge that the kernel cannot drop to make room.
    pub unreclaimable_bytes: u64,
    /// The tightest limit of the cgroup and those above it.
    pub limit_bytes: Option<u64>,
    /// What is left of that limit once the kernel has reclaimed all it can. Other cgroups may share the limit.
    pub room_bytes: Option<u64>,
}

/// Some surveys of one subject, oldest first.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Series {
    pub subject: Subject,
    pub surveys: Vec<Survey>,
}

impl Series {
    /// The little that a trace's own points tell. This stands in where there are no real surveys.
    pub fn from_points(Timeline { trace, points }: &Timeline) -> Self {
        let subject = Subject::of_trace(trace);
        Self {
            surveys: points.iter().map(|it| Survey::from_point(&subject, it)).collect(),
            subject,
        }
    }
}

impl Usage {
    /// The share of the limit that the kernel cannot reclaim.
    pub fn fullness(self) -> Option<f64> {
        Some(1.0 - self.room_bytes? as f64 / self.limit_bytes?.max(1) as f64)
    }
}

impl Survey {
    /// Whether an allocator's heap was walked, which is the dear part of a survey.
    pub fn has_census(&self) -> bool {
        self.root.all().any(|part| part.kind == Kind::MallocInUse)
    }

    /// The little that one point of a trace tells. This stands in where there is no real survey.
    pub fn from_point(subject: &Subject, point: &Point) -> Self {
        let levels = &point.levels;
        let file_bytes = levels
            .resident_bytes
            .saturating_sub(levels.anonymous_bytes)
            .saturating_sub(levels.shared_bytes);
        let parts = vec![
            Part {
                swapped_bytes: levels.swapped_bytes,
                ..Part::new(Kind::Unexplained, Part::UNSURVEYED, levels.anonymous_bytes)
            },
            Part::new(Kind::SharedMemory, "shared memory", levels.shared_bytes),
            Part { reclaimable_bytes: file_bytes, ..Part::new(Kind::Files, "files", file_bytes) },
        ];
        Self {
            at_ms: crate::time::start_of(point.end),
            root: Part { pid: subject.pid, ..Part::sum(Kind::Process, &subject.name, parts) },
            share_bytes: levels.anonymous_bytes,
            ..Self::default()
        }
    }
}
