//! One node of a survey's tree. Its parts add up to it.

use serde::{Deserialize, Serialize};

use super::kind::Kind;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Part {
    pub kind: Kind,
    /// The name holds no figure, so that a part can be followed from one survey to the next.
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pid: Option<u32>,
    /// What is resident.
    pub bytes: u64,
    /// The size as its owner counts it, resident or not. For shared memory it is the whole file.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size_bytes: Option<u64>,
    #[serde(skip_serializing_if = "is_zero")]
    pub swapped_bytes: u64,
    /// The part of `bytes` that is in huge pages.
    #[serde(skip_serializing_if = "is_zero")]
    pub huge_bytes: u64,
    /// The part of `bytes` that the kernel can drop when it needs room.
    #[serde(skip_serializing_if = "is_zero")]
    pub reclaimable_bytes: u64,
    /// The part of an allocator's free memory that a trim or a purge would give back.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub returnable_bytes: Option<u64>,
    /// For an allocator in a traced process, what the trace has seen allocated and not freed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub traced_bytes: Option<u64>,
    /// How many arenas, blocks, threads, processes or files it has.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub count: Option<u64>,
    /// An allocator's memory again, by arena.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub arenas: Vec<Row>,
    /// The same by the size of the blocks.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sizes: Vec<Row>,
    /// The largest of the program's own pools, which it fills from the allocator.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub pools: Vec<Row>,
    pub parts: Vec<Part>,
}

/// One line of a census: an arena, a range of sizes, or a pool.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Row {
    pub name: String,
    /// How many blocks are in use.
    pub blocks: u64,
    /// Their size, resident or not.
    pub in_use_bytes: u64,
    /// What is free, and resident.
    pub free_bytes: u64,
    pub returnable_bytes: u64,
}

fn is_zero(bytes: &u64) -> bool {
    *bytes == 0
}

fn add_optional(sum: &mut Option<u64>, more: Option<u64>) {
    *sum = more.map(|more| more.saturating_add(sum.unwrap_or(0))).or(*sum);
}

impl Part {
    /// The name of anonymous memory that nobody has looked into.
    pub const UNSURVEYED: &str = "anonymous memory";
    /// The name of the mappings whose stacks the ledger has.
    pub const TRACED_MAPPINGS: &str = "mappings made while tracing";
    /// The name of processes that were only counted.
    pub const UNNAMED_PROCESSES: &str = "processes";
    /// The name of the kernel's memory under cgroups v1, which does not say what that is used for.
    pub const UNDIVIDED_KERNEL: &str = "all uses, which cgroups v1 does not tell apart";
    /// The name of the memory that memtrace itself has put into a process.
    pub const GATE: &str = "memtrace's gate";
    /// The names of the spans of Go's heap that hold objects, of its pages in no span, and of what the
    /// runtime keeps beside that heap.
    pub const GO_IN_USE: &str = "in use";
    pub const GO_IDLE: &str = "idle";
    pub const GO_TABLES: &str = "the Go runtime's tables";
    /// The name of what a process has grown by since its own last survey, in the survey of its cgroup.
    pub const ADDED: &str = "added since its last survey";

    pub fn new(kind: Kind, name: impl Into<String>, bytes: u64) -> Self {
        Self { kind, name: name.into(), bytes, ..Self::default() }
    }

    /// The sum of `parts`. It keeps those that hold anything, largest first.
    pub fn sum(kind: Kind, name: impl Into<String>, mut parts: Vec<Self>) -> Self {
        let mut sum = Self::new(kind, name, 0);
        parts.retain(|part| !part.is_empty());
        parts.sort_by_key(|part| std::cmp::Reverse((part.bytes, part.size_bytes)));
        parts.iter().for_each(|part| sum.add_figures(part));
        Self { parts, ..sum }
    }

    fn is_empty(&self) -> bool {
        self.bytes == 0
            && self.swapped_bytes == 0
            && self.size_bytes.is_none_or(|size| size == 0)
            && self.parts.is_empty()
    }

    /// Adds those of another part's figures that add up through the tree.
    pub fn add_figures(&mut self, other: &Self) {
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.swapped_bytes = self.swapped_bytes.saturating_add(other.swapped_bytes);
        self.huge_bytes = self.huge_bytes.saturating_add(other.huge_bytes);
        self.reclaimable_bytes = self.reclaimable_bytes.saturating_add(other.reclaimable_bytes);
    }

    /// Makes one part of this and another like it, all the way down.
    pub fn absorb(&mut self, other: Self) {
        // A part that has no parts of its own would leave a gap in the other's.
        let are_alike = self.parts.is_empty() == other.parts.is_empty();
        self.add_figures(&other);
        add_optional(&mut self.size_bytes, other.size_bytes);
        add_optional(&mut self.returnable_bytes, other.returnable_bytes);
        add_optional(&mut self.traced_bytes, other.traced_bytes);
        add_optional(&mut self.count, other.count);
        (self.pid, self.arenas, self.sizes, self.pools) = Default::default();
        if !are_alike {
            return self.parts.clear();
        }
        for part in other.parts {
            match self.parts.iter_mut().find(|own| own.kind == part.kind && own.name == part.name) {
                Some(own) => own.absorb(part),
                None => self.parts.push(part),
            }
        }
    }

    /// Brings the part to `bytes`, and each of its own parts in proportion.
    pub fn scale_to(&mut self, bytes: u64) {
        let whole = u128::from(self.bytes.max(1));
        let scaled = |figure: u64| (u128::from(figure) * u128::from(bytes) / whole) as u64;
        self.huge_bytes = scaled(self.huge_bytes);
        self.reclaimable_bytes = scaled(self.reclaimable_bytes);
        self.returnable_bytes = self.returnable_bytes.map(scaled);
        // Scaling the running sum leaves no remainder.
        let mut before = 0_u64;
        for part in &mut self.parts {
            let after = before.saturating_add(part.bytes);
            part.scale_to(scaled(after) - scaled(before));
            before = after;
        }
        self.bytes = bytes;
    }

    /// This part, and all below it.
    pub fn all(&self) -> impl Iterator<Item = &Self> {
        let mut pending = vec![self];
        std::iter::from_fn(move || {
            pending.pop().inspect(|it| pending.extend(it.parts.iter().rev()))
        })
    }

    /// Whether both are the same part, perhaps in different surveys.
    pub fn is_same_as(&self, other: &Self) -> bool {
        (self.kind, self.pid, &self.name) == (other.kind, other.pid, &other.name)
    }

    /// The one of its own parts that is the same as `part`.
    pub fn counterpart(&self, part: &Self) -> Option<&Self> {
        self.parts.iter().find(|own| own.is_same_as(part))
    }

    /// The first of its own parts that is of this kind.
    pub fn part(&self, kind: Kind) -> Option<&Self> {
        self.parts.iter().find(|part| part.kind == kind)
    }

    /// What the kernel cannot simply drop, whether that is resident or in swap. A shared file counts
    /// whole, also where a process has written to it without mapping it.
    pub fn held_bytes(&self) -> u64 {
        let own =
            self.bytes.saturating_sub(self.reclaimable_bytes).saturating_add(self.swapped_bytes);
        if self.kind == Kind::SharedMemory {
            own.max(self.size_bytes.unwrap_or(0))
        } else if self.kind == Kind::Process && !self.parts.is_empty() {
            self.parts.iter().map(Self::held_bytes).fold(0, u64::saturating_add)
        } else {
            own
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn tree(sizes: &[Vec<u64>]) -> Part {
        let leaf =
            |(index, &bytes): (usize, &u64)| Part::new(Kind::Mapped, index.to_string(), bytes);
        let branch = |(index, sizes): (usize, &Vec<u64>)| {
            Part::sum(Kind::Mapped, index.to_string(), sizes.iter().enumerate().map(leaf).collect())
        };
        Part::sum(Kind::Process, "", sizes.iter().enumerate().map(branch).collect())
    }

    fn adds_up(tree: &Part) -> bool {
        let sum = |part: &Part| part.parts.iter().map(|part| part.bytes).sum::<u64>();
        tree.all().all(|part| part.parts.is_empty() || part.bytes == sum(part))
    }

    proptest! {
        #[test]
        fn parts_add_up_after_absorbing_and_scaling(
            first in prop::collection::vec(prop::collection::vec(0..1_u64 << 40, 0..4), 1..4),
            second in prop::collection::vec(prop::collection::vec(0..1_u64 << 40, 0..4), 1..4),
            share in 0.0..1.0_f64,
        ) {
            let mut sum = tree(&first);
            sum.absorb(tree(&second));
            prop_assert_eq!(sum.bytes, first.iter().chain(&second).flatten().sum::<u64>());
            prop_assert!(adds_up(&sum));
            sum.scale_to((sum.bytes as f64 * share) as u64);
            prop_assert!(adds_up(&sum));
        }
    }
}
