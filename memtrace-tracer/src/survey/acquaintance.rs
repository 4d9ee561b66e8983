//! What the caller of a survey or a scan knows beyond `/proc`. Without a daemon, that is next to nothing.

use std::path::PathBuf;

use memtrace_common::ledger::StackHash;
use memtrace_profile::survey::heap::Call;
use memtrace_profile::trace::{Pod, TraceId};

use super::heap::Sample;
use crate::model::{Pid, TracedMapping};

pub trait Acquaintance {
    /// The pod of the container with this ID.
    fn pod(&self, _container: &str) -> Option<Pod> {
        None
    }

    fn trace(&self, _pid: Pid) -> Option<Traced> {
        None
    }

    /// Calls `visit` with each block that a trace has recorded, and has not seen freed.
    fn each_sample(&self, _trace: TraceId, _visit: &mut dyn FnMut(Sample)) {}

    /// The innermost calls of each of these stacks of a trace. A stack that has no names has none.
    fn calls(&self, _trace: TraceId, stacks: &[StackHash]) -> Vec<Vec<Call>> {
        vec![Vec::new(); stacks.len()]
    }

    /// The most memory that the caller can spare for a scan.
    fn memory_share(&self) -> Option<u64> {
        None
    }

    /// The directories in which debug files are looked for first.
    fn debug_dirs(&self) -> &[PathBuf] {
        &[]
    }
}

impl Acquaintance for () {}

/// What a live trace adds to a survey of its process.
pub struct Traced {
    pub(super) id: TraceId,
    pub(super) heap_bytes: u64,
    pub(super) mappings: Vec<TracedMapping>,
}
