//! What the daemon can tell a survey or a scan beyond `/proc`: pods, and what its traces have seen.

use std::path::PathBuf;
use std::time::Duration;

use memtrace_profile::analysis::calls::innermost;
use memtrace_profile::query::Names;
use memtrace_profile::record::StackId;
use memtrace_profile::store::Reader;
use memtrace_profile::survey::Series;
use memtrace_profile::survey::heap::Call;
use memtrace_profile::trace::{Pod, TraceId};
use memtrace_tracer::{Acquaintance, Pid, Sample, StackHash, Surveyor, Traced, TracerHandle};

use super::room::ROOM;
use crate::select::Pods;

/// A scan waits this long for the tracer to store a tick, and then goes without the names of stacks.
const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) struct Known {
    pub(crate) surveyor: Surveyor,
    pub(crate) tracer: TracerHandle,
    pub(crate) pods: Option<Pods>,
    pub(crate) store: PathBuf,
    pub(crate) debug_dirs: Vec<PathBuf>,
}

impl Known {
    /// Stores the surveys of a series that was taken on request.
    pub(super) fn keep(&self, Series { subject, surveys }: &Series) {
        surveys.iter().for_each(|it| self.surveyor.keep(subject.clone(), it.clone()));
        self.tracer.flush(PATIENCE);
    }

    fn read_calls(
        &self,
        trace: TraceId,
        ids: &[StackId],
    ) -> memtrace_profile::Result<Vec<Vec<Call>>> {
        let mut names = Names::default();
        let stacks = names.stacks(&Reader::beside_writer(&self.store)?, trace, ids)?;
        let frames = names.take_new_frames();
        let frames_of =
            |indices: &[u32]| Vec::from_iter(indices.iter().map(|&it| frames[it as usize].clone()));
        Ok(stacks.iter().map(|(indices, _)| innermost(&frames_of(indices))).collect())
    }
}

impl Acquaintance for Known {
    fn pod(&self, container: &str) -> Option<Pod> {
        self.pods.as_ref()?.pod(container)
    }

    fn trace(&self, pid: Pid) -> Option<Traced> {
        self.surveyor.traced(pid)
    }

    fn each_sample(&self, trace: TraceId, visit: &mut dyn FnMut(Sample)) {
        self.surveyor.each_sample(trace, visit);
    }

    fn calls(&self, trace: TraceId, stacks: &[StackHash]) -> Vec<Vec<Call>> {
        // The first tick names the newest stacks, and the second brings the answer.
        self.tracer.flush(PATIENCE);
        let answer = self.surveyor.ask_for_stacks(trace, stacks);
        self.tracer.flush(PATIENCE);
        let ids = answer.try_recv().unwrap_or_else(|_| vec![None; stacks.len()]);
        let named = self.read_calls(trace, &Vec::from_iter(ids.iter().flatten().copied()));
        let named = named
            .inspect_err(|error| tracing::warn!("a scan has no names for its stacks: {error}"));
        let mut named = named.into_iter().flatten();
        ids.iter().map(|id| id.and_then(|_| named.next()).unwrap_or_default()).collect()
    }

    fn memory_share(&self) -> Option<u64> {
        Some(ROOM.large_bytes() as u64)
    }

    fn debug_dirs(&self) -> &[PathBuf] {
        &self.debug_dirs
    }
}
