//! Says what the ledger knows of a heap that grows though it has no suspect.

use super::origin;
use crate::analysis::explain::{Cause, Finding};
use crate::profile::{Frame, Profile};
use crate::survey::Kind;
use crate::units::bytes;

/// Gives a finding about a heap the stack that holds most of it, or says that the trace has none.
pub(super) fn add_stack(finding: &mut Finding, heap: &Profile) {
    let is_heap = matches!(finding.kind, Kind::Malloc | Kind::MallocInUse | Kind::Unexplained);
    let Some(pid) = finding.pid.filter(|_| is_heap) else { return };
    let largest =
        heap.samples.iter().find(|it| heap.trace_of(it).is_some_and(|trace| trace.pid == pid));
    finding.remedy = match largest.filter(|sample| sample.value >= finding.bytes / 4) {
        Some(sample) => {
            let frames: Vec<&Frame> = heap.frames_of(sample).collect();
            let name = origin::of(&frames).or(frames.last().copied()).map(Frame::name).unwrap_or_default();
            format!(
                "{name} holds the most, with {}. Its blocks do not look leaked, so look for a queue that \
                 falls behind, or a large buffer that is being filled. `memtrace flame --pid {pid}` shows the stacks.",
                bytes(sample.value)
            )
        }
        None if finding.cause == Cause::Unknown => format!(
            "The trace has not seen this being allocated. Either memory from before the trace is being \
             filled, or `memtrace top --metric mapped_space --pid {pid}` shows who has mapped it."
        ),
        None => "The trace has seen no stack allocate that much. A large block from before the trace may be \
            filling up, or `memtrace status` says why the trace misses some of the heap."
            .to_owned(),
    };
}
