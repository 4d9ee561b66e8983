//! What limits the claims of a scan, in words.

use memtrace_profile::survey::{Kind, Part};
use memtrace_profile::units::bytes;

use super::reach::settle::Doubt;
use super::scan::Outcome;

/// Memory that the scan does not list is mentioned from this size on.
const MIN_BYTES: u64 = 1 << 20;
/// The newest block or two of a growing heap are often half made.
const MIN_UNPARSED_BYTES: u64 = 32 << 10;

/// `tree` is the process's survey, and `unlisted` are the parts in that of the heaps that have no list of blocks.
pub(super) fn of(
    outcome: &Outcome,
    tree: &Part,
    unlisted: &[&Part],
    is_traced: bool,
) -> Vec<String> {
    let mut notices = Vec::new();
    for heap in unlisted.iter().filter(|heap| heap.bytes >= MIN_BYTES || outcome.heap.blocks == 0) {
        let sequel = match (outcome.has_unlisted_samples, is_traced) {
            (true, _) => "",
            (false, true) => {
                ". Once its trace has recorded some blocks, a scan can tell which stacks lose them"
            }
            (false, false) => {
                ". If memtraced traces the process, a scan can tell which stacks lose their blocks"
            }
        };
        notices.push(format!(
            "{} has {}, whose blocks cannot be listed: memtrace has that census only for glibc, jemalloc \
             and CPython{sequel}",
            heap.name,
            bytes(heap.bytes)
        ));
    }
    if outcome.has_unlisted_samples {
        notices.push(
            "where the blocks cannot be listed, only those that the trace has recorded were looked for. Free memory \
             counts as a holder there, so a stack with none lost may still leak"
                .to_owned(),
        );
    }
    let heaps = tree.parts.iter().filter(|part| part.kind == Kind::Malloc);
    let unparsed: u64 = heaps.filter_map(|heap| Some(heap.part(Kind::Unexplained)?.bytes)).sum();
    if unparsed >= MIN_UNPARSED_BYTES {
        notices.push(format!(
            "{} of the heap could not be read as blocks, because it changed meanwhile or is damaged",
            bytes(unparsed)
        ));
    }
    for managed in
        tree.parts.iter().filter(|part| [Kind::JavaHeap, Kind::GoHeap].contains(&part.kind))
    {
        notices.push(format!(
            "the objects in its {} ({}) are not listed. A block that this heap points to counts as held, \
             even if only garbage points to it",
            managed.name,
            bytes(managed.bytes)
        ));
    }
    if let Some(other) =
        tree.part(Kind::Unexplained).filter(|it| it.bytes > outcome.heap.bytes.max(MIN_BYTES))
    {
        notices.push(format!(
            "{} of its memory belongs to no allocator that memtrace knows, and is not listed. A managed heap \
             such as that of Node.js looks so",
            bytes(other.bytes)
        ));
    }
    notices.extend(on_the_lost(outcome));
    notices
}

fn on_the_lost(outcome: &Outcome) -> Option<String> {
    let holding = outcome.heap.holding.as_ref()?;
    let reason = match outcome.doubt {
        Some(Doubt::Swap) => {
            "some of the process is in swap, which is not read and may hold pointers".to_owned()
        }
        Some(Doubt::Restless) => format!(
            "the heap did not settle in {} passes. Try again when the process is less busy",
            holding.passes
        ),
        Some(Doubt::Vast) => "its mappings are too vast to be read whole".to_owned(),
        None => {
            let mut reaches = holding.stacks.iter().map(|it| &it.reach).chain([&holding.reach]);
            let island = match outcome.is_one_island {
                true => {
                    ". Most of what is lost hangs together, so one such pointer could hold it all"
                }
                false => "",
            };
            return reaches.any(|reach| reach.lost_blocks > 0).then(|| {
                format!(
                    "a block also looks lost if the only pointer to it is in a register, is not aligned, or is \
                     compressed, encoded or tagged beyond recognition{island}"
                )
            });
        }
    };
    Some(format!("there is no verdict on what is lost, since {reason}"))
}
