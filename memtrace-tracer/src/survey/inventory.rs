//! What a survey has found in one process, and the trees that are made of it.

use std::collections::BTreeMap;

use memtrace_profile::survey::{Kind, Part, Row};

use super::amounts::{Amount, Measure};
use super::census::Heap;
use super::claims::Owner;
use super::listing;
use super::owners::{hotspot, stacks};
use crate::target::SharedFile;

pub(super) struct Inventory {
    /// The process's own name and ID, with no figures yet.
    pub(super) root: Part,
    pub(super) amounts: BTreeMap<Owner, Amount>,
    pub(super) heaps: Vec<Heap>,
    pub(super) files: Vec<SharedFile>,
    /// The number of stacks, and their size.
    pub(super) stacks: (u64, u64),
    pub(super) has_jvm: bool,
    pub(super) pools: Vec<Row>,
    pub(super) traced_bytes: Option<u64>,
    pub(super) notices: Vec<String>,
}

impl Inventory {
    /// ZGC keeps the Java heap in a file of this name.
    fn is_java_heap(&self, file: &SharedFile) -> bool {
        self.has_jvm && file.name.contains("java_heap")
    }

    /// The files in memory that it maps or has open, each with whether [`Self::tree`] counts it as charged.
    pub(super) fn files(&self) -> impl Iterator<Item = (&SharedFile, bool)> {
        self.files.iter().map(|file| (file, self.is_java_heap(file)))
    }

    pub(super) fn notices(&self) -> Vec<String> {
        let failures = self.heaps.iter().filter_map(|heap| {
            let reason = heap.census.as_ref()?.as_ref().err()?;
            Some(format!("what {} has in use is unknown: {reason}", heap.allocator))
        });
        self.notices.iter().cloned().chain(failures).collect()
    }

    /// The allocators whose blocks can be listed and that have any, and the parts of the others in `tree`.
    pub(super) fn heaps_in<'a>(&self, tree: &'a Part) -> (Vec<&'static str>, Vec<&'a Part>) {
        let (mut listed, mut unlisted) = (Vec::new(), Vec::new());
        for heap in &self.heaps {
            let part = tree.parts.iter().find(|part| part.name == heap.part_name());
            match heap.is_listed() {
                true => listed.extend(part.map(|_| heap.allocator)),
                false => unlisted.extend(part),
            }
        }
        (listed, unlisted)
    }

    fn amount(&self, owner: &Owner) -> Amount {
        self.amounts.get(owner).copied().unwrap_or_default()
    }

    pub(super) fn tree(&self, measure: Measure) -> Part {
        let mut parts: Vec<Part> =
            (0..self.heaps.len()).map(|index| self.heap(index, measure)).collect();
        if let Some(largest) = parts.iter_mut().max_by_key(|heap| heap.bytes) {
            (largest.traced_bytes, largest.pools) = (self.traced_bytes, self.pools.clone());
        }
        let mut groups: BTreeMap<(Kind, &str), Vec<Part>> = BTreeMap::new();
        for (owner, amount) in &self.amounts {
            match owner {
                Owner::Alone(kind, name) => {
                    let (count, size_bytes) =
                        (*owner == stacks::owner()).then_some(self.stacks).unzip();
                    parts.push(Part { count, size_bytes, ..amount.part(*kind, name, measure) });
                }
                Owner::Within(kind, group, name) => groups
                    .entry((*kind, group))
                    .or_default()
                    .push(amount.part(*kind, name, measure)),
                Owner::Heap(_) | Owner::HeapTables(_) | Owner::Shared(_) => {}
            }
        }
        parts.extend(groups.into_iter().map(|((kind, name), it)| listing::largest(kind, name, it)));
        parts.extend(self.shared(measure));
        Part { pid: self.root.pid, ..Part::sum(Kind::Process, &self.root.name, parts) }
    }

    fn heap(&self, index: usize, measure: Measure) -> Part {
        let Heap { arenas, census, .. } = &self.heaps[index];
        let name = self.heaps[index].part_name();
        let blocks = self.amount(&Owner::Heap(index));
        let mut whole = blocks.part(Kind::Malloc, &name, Measure::Resident);
        let tables = self.amount(&Owner::HeapTables(index)).part(
            Kind::Mapped,
            "the allocator's own tables",
            measure,
        );
        let Some(Ok(census)) = census else {
            let mut whole = Part { count: *arenas, ..blocks.part(Kind::Malloc, &name, measure) };
            whole.add_figures(&tables);
            return whole;
        };
        whole.parts = census.divide(&whole);
        if measure == Measure::Charged {
            whole.scale_to(blocks.charged);
        }
        let size_bytes =
            whole.parts.iter().filter_map(|part| part.size_bytes).reduce(u64::saturating_add);
        whole.parts.push(tables);
        Part {
            size_bytes,
            count: *arenas,
            arenas: if arenas.is_some() { census.by_arena() } else { Vec::new() },
            sizes: census.by_size(),
            ..Part::sum(Kind::Malloc, name, whole.parts)
        }
    }

    /// The shared memory, and a Java heap that lies in that.
    fn shared(&self, measure: Measure) -> Vec<Part> {
        let (mut parts, mut others) = (Vec::new(), Vec::new());
        for (index, file) in self.files.iter().enumerate() {
            let mut part =
                self.amount(&Owner::Shared(index)).part(Kind::SharedMemory, &file.name, measure);
            // The kernel counts a page once for each mapping of it, and ZGC has three.
            if file.bytes > 0 {
                part.scale_to(part.bytes.min(file.bytes));
            }
            match (self.is_java_heap(file), measure) {
                (true, Measure::Resident) => parts.push(hotspot::as_java_heap(part)),
                (true, Measure::Charged) => parts.push(hotspot::as_java_heap(Part {
                    bytes: file.bytes.saturating_sub(part.swapped_bytes),
                    ..part
                })),
                (false, Measure::Resident) => {
                    others.push(Part { size_bytes: Some(file.bytes), ..part })
                }
                (false, Measure::Charged) => others.push(Part { swapped_bytes: 0, ..part }),
            }
        }
        parts.push(listing::largest(Kind::SharedMemory, "shared memory", others));
        parts
    }
}
