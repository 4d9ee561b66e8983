//! Where a JVM keeps its own memory, as far as its tables tell.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use anyhow::{Context, Result};
use memtrace_common::memory::Memory;

use super::code_cache::CodeCache;
use super::structs::{Field, Structs, VARIABLE_PREFIX};
use crate::target::TargetMemory;

/// The walk over the classes ends after this many, and so does that over their loaders.
const MAX_CLASSES: usize = 100_000;
/// Metaspace is committed in pieces of this size, so one address in each is enough.
const GRANULE_BYTES: u64 = 64 << 10;

pub(crate) struct JvmAreas {
    /// This is empty under ZGC, whose heap is a shared file.
    pub(crate) java_heap: Range<u64>,
    /// The code heaps, and the map of each.
    pub(crate) code: Vec<Range<u64>>,
    /// Some addresses in Metaspace. The tables do not give its bounds.
    pub(crate) metadata: BTreeSet<u64>,
    /// The address of the collector's own object.
    pub(crate) collector: u64,
}

impl JvmAreas {
    /// Whether a file that exports these variables is a JVM.
    pub(crate) fn are_in(variables: &HashMap<String, u64>) -> bool {
        variables.keys().any(|name| name.starts_with(VARIABLE_PREFIX))
    }

    pub(crate) fn read(variables: &HashMap<String, u64>, memory: &TargetMemory) -> Result<Self> {
        Self::with_layout(&Structs::read(variables, memory)?, memory)
    }

    pub(super) fn with_layout(structs: &Structs, memory: &TargetMemory) -> Result<Self> {
        let collector = memory.read(structs.address("Universe::_collectedHeap")?);
        let collector = collector.filter(|&it| it != 0).context("it has not started yet")?;
        let reserved = structs.field("CollectedHeap::_reserved")?;
        let part = |name| structs.field(name).ok()?.within(reserved).get(collector, memory);
        let start = part("MemRegion::_start").unwrap_or(0);
        let bytes = part("MemRegion::_word_size").unwrap_or(0).saturating_mul(8);
        Ok(Self {
            java_heap: start..start.saturating_add(bytes),
            code: code(structs, memory).unwrap_or_default(),
            metadata: metadata(structs, memory).unwrap_or_default(),
            collector,
        })
    }
}

fn code(structs: &Structs, memory: &TargetMemory) -> Option<Vec<Range<u64>>> {
    // The release decides only how frames are walked.
    let heaps = CodeCache::new(structs, 0).ok()?.walker(memory)?.heaps;
    let ranges = heaps.iter().flat_map(|heap| {
        let map_bytes = heap.length >> heap.log2_segment_bytes.min(63);
        [(heap.start, heap.length), (heap.segment_map, map_bytes)]
    });
    Some(ranges.map(|(start, bytes)| start..start.saturating_add(bytes)).collect())
}

/// The address of each class, and of its constants, which lie in another part of Metaspace.
fn metadata(structs: &Structs, memory: &TargetMemory) -> Result<BTreeSet<u64>> {
    let list = |first: Option<u64>, link: Field| {
        let items = std::iter::successors(first, move |&item| link.get(item, memory));
        items.take_while(|&item| item != 0).take(MAX_CLASSES)
    };
    let first_loader = memory.read(structs.address("ClassLoaderDataGraph::_head")?);
    let (first_class, next_class) =
        (structs.field("ClassLoaderData::_klasses")?, structs.field("Klass::_next_link")?);
    let constants = structs.field("InstanceKlass::_constants")?;
    let classes = list(first_loader, structs.field("ClassLoaderData::_next")?)
        .flat_map(|loader| list(first_class.get(loader, memory), next_class));
    let addresses =
        classes.take(MAX_CLASSES).flat_map(|class| [Some(class), constants.get(class, memory)]);
    Ok(addresses.flatten().map(|address| address - address % GRANULE_BYTES).collect())
}
