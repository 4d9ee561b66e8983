//! The kernel's view of one trace. Userspace maps this memory, and steers the trace by writing it.

use bytemuck::{Pod, Zeroable};

use crate::new_code::NewCode;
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
    /// The slot of a process whose life is followed, but which is not traced.
    pub const NONE: Self = Self(u16::MAX);
}

/// The value in `PROCESSES`, the map of the processes whose forks, execs and exits are reported.
/// It holds enough to make up for a report that was lost.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Followed {
    /// The nearest process whose entry userspace wrote: this one, or one that it descends from.
    pub ancestor: u32,
    pub slot: Slot,
    /// Nonzero from a `vfork` until the exec that follows it.
    pub shares_memory: u16,
}

/// The fields that every probe reads come first, and share no cache line with the counters.
#[repr(C)]
#[derive(Default)]
pub struct TraceState {
    /// The trace's number, or 0 while nothing may be recorded. Userspace sets and clears it,
    /// and the kernel clears it at an exec or an exit.
    pub id: Shared,
    /// The mean number of bytes between samples; 0 records everything.
    pub interval: Shared,
    /// The least interval that the number of `blocks` allows. The kernel keeps it up to date.
    pub floor: Shared,
    /// Nonzero if the kernel may raise the interval.
    pub adaptive: Shared,
    /// The most blocks that the trace may hold.
    pub quota: Shared,
    /// The root page of the process's table of code.
    pub code_ranges: Shared,
    /// Counts the changes between recording and, while it is odd, watching only frees.
    pub epoch: Shared,
    /// Goes into the hash of every stack. Userspace changes it when a module ID gets a new meaning.
    pub salt: Shared,

    /// Nonzero if a thread that maps code is to be stopped until userspace has seen the code.
    pub held: Shared,
    /// The number of stopping signals that were sent and have not been intercepted yet.
    pub holds: Shared,
    /// The thread that the probes are scoped by. The kernel reports its exit.
    pub link_tid: Shared,
    /// Nonzero once classic links see every call begin. Session links then only finish their calls.
    pub sessions_retired: Shared,
    /// One of the values in [`returns`].
    pub returns: Shared,
    /// Nonzero while userspace has too many of this trace's events waiting, and wants no more.
    pub congested: Shared,
    /// The [`Ending`](crate::event::Ending) that the ring had no room for, or 0.
    pub unreported_end: Shared,
    pub new_code: NewCode,
    /// The number of the trace's entries in `BLOCKS`.
    pub blocks: Shared,
    /// How many more samples may be taken before the interval doubles. The value is signed.
    pub credit: Shared,
    /// The number of blocks recorded since userspace last looked.
    pub samples: Shared,
    /// The time spent recording blocks, since the trace began.
    pub busy_ns: Shared,
    /// The largest interval that thinned a sample since userspace last looked.
    pub widest_interval: Shared,
    /// The number of the trace's entries in `STACKS`. One trace may not fill that map.
    pub stacks: Shared,
    /// How often the trace has asked for an entry in this tick's larger map of changes, which it may
    /// not fill either.
    pub spills: Shared,
    pub losses: LossCounters,

    /// The mean number of bytes between the mapping calls that are reported; 0 reports them all.
    pub mapping_interval: Shared,
    /// How many of the usual CPU samples each one stands for. 0 means 1.
    pub cpu_stride: Shared,
    /// The mapping calls that were reported since the trace began, and the time spent on them.
    pub mappings: Work,
    /// The sum of those calls' lengths, where none counts as less than the interval.
    pub mapping_bytes: Shared,
    pub cpu_samples: Work,
    /// Nonzero if a thread with a signal stack above its own has allocated since userspace last looked.
    pub has_new_signal_stack: Shared,
    /// Nonzero once the process has mapped something else over code that has breakpoints.
    pub is_overlaid: Shared,
    /// Nonzero while the process is stopped for that, and userspace has not seen to it.
    pub awaits_repair: Shared,
    /// The start and the end of each piece of code that has breakpoints.
    pub probed_code: [[Shared; 2]; MAX_PROBED_FILES],
    /// For each side of the clock, how the heap's bytes and its blocks have moved in that tick.
    pub swings: [[Swing; 2]; 2],
    /// The last [`HeapId`](crate::ledger::HeapId) that was given out.
    pub last_heap: Shared,
    /// Nonzero once a block may lie in a private heap without being marked with that heap.
    pub has_unmarked_blocks: Shared,
    pub placement: Placement,
    /// A held thread is also stopped when it maps a number of anonymous bytes in this range.
    pub held_at_bytes: [Shared; 2],
    _padding: [Shared; 5],
}

/// A process with more allocators than this has only so many guarded against being copied.
pub const MAX_PROBED_FILES: usize = 4;

/// How often the programs have done one kind of work, and how long that took in all.
#[repr(C)]
#[derive(Default)]
pub struct Work {
    pub count: Shared,
    pub ns: Shared,
}

/// What the mapping call that is under way has done so far. A call changes an address space only while it
/// holds that space's lock, so one of these serves all of a process's threads.
#[repr(C)]
#[derive(Default)]
pub struct Placement {
    /// Tells the call from any other, or is 0 if there is no call.
    pub call: Shared,
    /// The start of the free addresses that the kernel has found for the call, or 0 if it has not looked.
    pub found: Shared,
    /// The mapping that the call has stored, with any neighbours that it was merged with. `end` is 0 if
    /// there is none.
    pub start: Shared,
    pub end: Shared,
    /// The process's private writable pages, as the last call has left them, or 0 before the first.
    pub data_pages: Shared,
}

/// How a total has moved since a tick began. Both figures are signed.
#[repr(C)]
#[derive(Default)]
pub struct Swing {
    pub net: Shared,
    /// The most that `net` has been just before it fell.
    pub high: Shared,
}

/// One counter for each way in which the kernel can fail to record something.
#[repr(C)]
#[derive(Default)]
pub struct LossCounters {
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
    pub called: u64,
    pub returns: u64,
    /// Allocations whose recording was left to chance. With none, the figures are exact.
    pub thinned: u64,
}

impl Hits {
    /// The hits on instructions, as opposed to those on returns.
    pub fn on_instructions(self) -> u64 {
        self.emulated + self.stepped + self.called
    }

    #[must_use]
    pub fn combine(self, other: Self, operation: fn(u64, u64) -> u64) -> Self {
        Self {
            emulated: operation(self.emulated, other.emulated),
            stepped: operation(self.stepped, other.stepped),
            called: operation(self.called, other.called),
            returns: operation(self.returns, other.returns),
            thinned: operation(self.thinned, other.thinned),
        }
    }
}

/// The states of a trace's return probes.
pub mod returns {
    pub const ON: u64 = 0;
    /// Probes on `ret` instructions see each new call, and the return probes only finish theirs.
    pub const DRAINING: u64 = 1;
    /// A call that still waits for its return probe will never be seen to end.
    pub const OFF: u64 = 2;
}
