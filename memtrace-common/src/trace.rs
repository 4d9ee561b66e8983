//! The kernel's view of one trace. Userspace maps this memory, and steers the trace by writing it.

use bytemuck::{Pod, Zeroable};

use crate::shared::Shared;

/// How many processes can be traced at once.
pub const MAX_TRACES: usize = 4096;

/// How many stacks the kernel remembers. Past that, it reports a stack each time that it sees it.
pub const MAX_STACKS: u32 = 1 << 17;

/// A trace's place in the `TRACES` and `HITS` arrays. Slots are reused; trace IDs are not.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Slot(pub u16);

impl Slot {
    /// In `PROCESSES`, a process whose life is followed but which is not traced.
    pub const NONE: Self = Self(u16::MAX);
}

/// The fields that every probe reads come first, and share no cache line with the counters.
#[repr(C)]
#[derive(Default)]
pub struct TraceState {
    /// The trace's ID, or 0 while nothing may be recorded.
    pub id: Shared,
    /// The mean number of bytes between samples; 0 records everything.
    pub interval: Shared,
    /// A least `interval`, which follows `blocks`.
    pub floor: Shared,
    /// Nonzero if the kernel may raise the interval.
    pub adaptive: Shared,
    /// The most blocks that the trace may hold.
    pub quota: Shared,
    /// The root page of the process's code ranges.
    pub code_ranges: Shared,
    /// Counts the changes between recording and, while it is odd, watching only frees.
    pub epoch: Shared,
    /// Nonzero if a thread that maps code is to be stopped until userspace has seen it.
    pub held: Shared,

    /// The thread that the probes are scoped by.
    pub anchor: Shared,
    pub blocks: Shared,
    /// How many more samples may be taken before the interval doubles. Signed.
    pub credit: Shared,
    /// Blocks recorded since userspace last looked.
    pub samples: Shared,
    /// Time spent recording blocks, in all.
    pub busy_ns: Shared,
    /// And on mappings and CPU samples.
    pub other_ns: Shared,
    /// The largest interval that thinned a sample since userspace last looked.
    pub widest_interval: Shared,
    /// Counts the mappings of code.
    pub code_mapped: Shared,
    /// The value of `code_mapped` that `code_ranges` reflects.
    pub code_known: Shared,
    /// While those two differ, `code_ranges` is wrong between these addresses.
    pub new_code_start: Shared,
    pub new_code_end: Shared,
    /// Stopping signals sent and not yet intercepted.
    pub holds: Shared,
    /// Its entries in `STACKS`, and this tick in the larger map of changes. Neither may be all its own.
    pub stacks: Shared,
    pub spills: Shared,
    pub losses: Losses,
    _padding: [Shared; 4],
}

/// One counter for each way in which the kernel can fail to record something.
#[repr(C)]
#[derive(Default)]
pub struct Losses {
    /// Allocations that the quota or the table had no room for.
    pub allocations: Shared,
    /// Frees of recorded blocks that neither the tick's changes nor the ring buffer had room for.
    pub frees: Shared,
    /// Stacks that the ring buffer had no room for.
    pub stacks: Shared,
    /// Mapping calls that the ring buffer had no room for.
    pub mappings: Shared,
    pub cpu_samples: Shared,
    /// Forks, execs and exits that could not be reported.
    pub life_events: Shared,
}

const _: () = assert!(size_of::<TraceState>().is_multiple_of(64));

/// A trace's probe hits on one CPU, by what they cost.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Hits {
    pub emulated: u64,
    pub stepped: u64,
    pub returns: u64,
    /// Allocations whose recording was left to chance. With none, the figures are exact.
    pub thinned: u64,
}

impl Hits {
    #[must_use]
    pub fn combine(self, other: Self, operation: fn(u64, u64) -> u64) -> Self {
        Self {
            emulated: operation(self.emulated, other.emulated),
            stepped: operation(self.stepped, other.stepped),
            returns: operation(self.returns, other.returns),
            thinned: operation(self.thinned, other.thinned),
        }
    }
}
