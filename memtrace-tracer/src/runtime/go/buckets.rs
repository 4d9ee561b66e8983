//! Reads the list in which Go's runtime keeps its heap profile, as `runtime/mprof.go` lays it out.
//!
//! There is a bucket for each stack and size. A new one goes to the front of the list, and from then on only
//! its counts change, so the program need not be stopped.

use std::collections::{HashMap, HashSet};
use std::hash::BuildHasher;

use memtrace_common::ledger::StackHash;
use memtrace_common::memory::Memory;
use memtrace_profile::record::{VARIANCE_UNIT, Weight};

use crate::target::TargetMemory;

pub(crate) const MAX_BUCKETS: usize = 200_000;
/// The runtime keeps no more frames than this, whatever `profstackdepth` says.
const MAX_DEPTH: u64 = 1024 + 8;
/// A header has two links, a type, a hash, the size of the blocks, and the depth of the stack.
const HEADER_WORDS: usize = 6;
/// This is the type `memProfile`.
const HEAP_BUCKET: u64 = 1;
/// No real count of samples, and no real size, comes near this.
const MAX_FIGURE: u64 = 1 << 46;

struct Bucket {
    stack: StackHash,
    size: u64,
    /// The address of the published numbers of allocations and of frees.
    counts: u64,
}

/// What a stack has allocated since the program began, and what it still has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Totals {
    pub(crate) allocated: Weight,
    pub(crate) held: Weight,
}

#[derive(Default)]
pub(crate) struct Buckets {
    known: Vec<Bucket>,
    /// The front of the list when it was last read.
    front: u64,
    /// The address and the depth of each stack's frames.
    stacks: HashMap<StackHash, (u64, u64)>,
    is_cut: bool,
}

impl Buckets {
    /// Whether the list has buckets that are not read.
    pub(crate) fn is_cut(&self) -> bool {
        self.is_cut
    }

    /// Each stack's totals, as of the last collection that has ended. `head` is the address of `mbuckets`.
    pub(crate) fn read(
        &mut self,
        head: u64,
        rate: u64,
        memory: &TargetMemory,
    ) -> Option<HashMap<StackHash, Totals>> {
        let front = memory.read(head)?;
        // The buckets are read after the pointer to them, and so are whole.
        memory.reread();
        self.add_new(front, memory)?;
        let mut totals: HashMap<StackHash, Totals> = HashMap::new();
        for &Bucket { stack, size, counts } in &self.known {
            let [allocations, frees] =
                memory.words(counts)?.map(|count: u64| count.min(MAX_FIGURE));
            if allocations > 0 {
                let totals = totals.entry(stack).or_default();
                totals.allocated += estimate(allocations, size, rate);
                totals.held += estimate(allocations.saturating_sub(frees), size, rate);
            }
        }
        Some(totals)
    }

    /// The return addresses of a stack, innermost first. Each inlined function has one too.
    pub(crate) fn addresses(&self, stack: StackHash, memory: &TargetMemory) -> Option<Vec<u64>> {
        let &(start, depth) = self.stacks.get(&stack)?;
        frames(start, depth, memory)
    }

    fn add_new(&mut self, front: u64, memory: &TargetMemory) -> Option<()> {
        let (mut next, mut new, mut seen) = (front, Vec::new(), HashSet::new());
        while next != self.front && !self.is_cut {
            let [_, link, kind, _, size, depth]: [u64; HEADER_WORDS] = memory.words(next)?;
            (kind == HEAP_BUCKET && depth <= MAX_DEPTH && size < MAX_FIGURE && seen.insert(next))
                .then_some(())?;
            let start = next + 8 * HEADER_WORDS as u64;
            let stack = StackHash(self.stacks.hasher().hash_one(frames(start, depth, memory)?));
            new.push((Bucket { stack, size, counts: start + 8 * depth }, (start, depth)));
            (next, self.is_cut) = (link, self.known.len() + new.len() >= MAX_BUCKETS);
        }
        for (bucket, frames) in new {
            self.stacks.insert(bucket.stack, frames);
            self.known.push(bucket);
        }
        self.front = front;
        Some(())
    }
}

fn frames(start: u64, depth: u64, memory: &TargetMemory) -> Option<Vec<u64>> {
    (0..depth).map(|index| memory.read(start + 8 * index)).collect()
}

/// What `count` samples of one size stand for. This is the sum of `scaleHeapSample` in `runtime/pprof`,
/// step for step, so that the figures agree to the byte.
fn estimate(count: u64, size: u64, rate: u64) -> Weight {
    if rate <= 1 || size == 0 {
        return Weight::exact(count.saturating_mul(size), count);
    }
    let chance = 1.0 - (-(size as f64) / rate as f64).exp();
    let scale = 1.0 / chance;
    let each_variance = (size as f64 * scale).powi(2) * (1.0 - chance) / VARIANCE_UNIT as f64;
    Weight {
        bytes: (count as f64 * size as f64 * scale) as u64,
        objects: (count as f64 * scale) as u64,
        variance: count.saturating_mul(each_variance as u64),
    }
}
