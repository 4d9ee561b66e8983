//! What the kernel tells userspace through the ring buffer. Every record starts with a [`Header`].

use bytemuck::{Pod, Zeroable};

use crate::address::Address;
use crate::arch::Registers;
use crate::ledger::{ChangeKey, Clock, HeapId, StackHash};
use crate::memory::ReturnProbes;
use crate::sampling::RawWeight;

pub const RING_BYTES: usize = 8 << 20;
/// The longest path of a library that an event can carry.
pub const PATH_BYTES: usize = 768;
/// SIGURG, which stops a launched command when it maps a library.
pub const HOLD_SIGNAL: u32 = 23;

/// Stands in place of an exit status for a victim of the OOM killer. No real status has this bit.
pub const OOM_KILLED: u32 = 1 << 31;

#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Kind(pub u32);

impl Kind {
    /// A [`Stack`], then its frames, innermost first.
    pub const STACK: Self = Self(1);
    /// A [`Snapshot`], then bytes of the stack.
    pub const SNAPSHOT: Self = Self(2);
    /// A [`Mapping`].
    pub const MAPPING: Self = Self(3);
    /// A [`Code`].
    pub const CODE: Self = Self(4);
    /// A [`Life`] whose `pid` is a new child. `detail` is 1 if it shares its parent's memory.
    pub const FORK: Self = Self(5);
    /// A [`Life`].
    pub const EXEC: Self = Self(6);
    /// A [`Life`] whose `detail` is the status, as `wait` gives it, or [`OOM_KILLED`].
    pub const EXIT: Self = Self(7);
    /// A [`Life`]: the thread that the probes are scoped by has left, and others remain.
    pub const LINK_THREAD_EXIT: Self = Self(8);
    /// A [`Change`].
    pub const CHANGE: Self = Self(9);
    /// A [`HeapDestroyed`].
    pub const HEAP_DESTROYED: Self = Self(10);
    /// A [`Stack`], then the words of the Python frames that belong to the snapshot with the same hash.
    pub const PYTHON_FRAMES: Self = Self(11);
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Header {
    pub kind: Kind,
    /// The number of the trace, or 0 for a process that has none.
    pub trace: u32,
}

/// A stack seen for the first time.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Stack {
    pub header: Header,
    pub hash: StackHash,
    /// An [`Outcome`](crate::memory::Outcome).
    pub outcome: u64,
}

/// A stack that runs through code whose table has not arrived, for userspace to walk.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Snapshot {
    pub header: Header,
    /// The hash is chosen at random, since the frames are unknown.
    pub hash: StackHash,
    pub registers: Registers,
    pub return_probes: ReturnProbes,
    /// How many bytes were copied, from the stack pointer up.
    pub length: u64,
}

/// A successful system call that changed the address space.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Mapping {
    pub header: Header,
    pub stack: StackHash,
    pub thread: u64,
    pub number: u64,
    pub arguments: [u64; 5],
    pub result: u64,
    /// The call was drawn as one in so many. It is 0 for a call that was not drawn, and is reported
    /// only for what it does to earlier mappings.
    pub stride: u64,
}

impl Mapping {
    /// Stands in place of the result of an `mprotect` that may have failed.
    pub const UNCONFIRMED: u64 = 1;
}

/// Executable memory was mapped. The event names the file, because the mapping may be gone before
/// userspace could look it up.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Code {
    pub header: Header,
    /// The mapping's number in the trace's [`NewCode`](crate::new_code::NewCode).
    pub serial: u64,
    pub start: Address,
    pub length: u64,
    pub file_offset: u64,
    /// 0 for anonymous memory.
    pub inode: u64,
    pub path_length: u64,
    /// The path's components, last first, each ended by a NUL. The slack lets the verifier see
    /// that any component fits at any position.
    pub path: [u8; PATH_BYTES + 256],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Life {
    pub header: Header,
    pub pid: u32,
    /// The process that it happened in: for a fork, the parent.
    pub source: u32,
    pub detail: u32,
    pub _padding: u32,
}

/// An exec or an exit in one word, which a trace's state keeps if the ring had no room for the event.
#[derive(Clone, Copy)]
pub struct Ending {
    pub kind: Kind,
    pub detail: u32,
}

impl Ending {
    #[inline(always)]
    pub fn to_bits(self) -> u64 {
        u64::from(self.kind.0) << 32 | u64::from(self.detail)
    }

    /// `None` for the zero that a trace's state begins with.
    pub fn from_bits(bits: u64) -> Option<Self> {
        (bits != 0).then_some(Self { kind: Kind((bits >> 32) as u32), detail: bits as u32 })
    }
}

/// A change that the maps of changes had no room for.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Change {
    pub header: Header,
    pub clock: Clock,
    pub key: ChangeKey,
    pub weight: RawWeight,
    pub is_free: u64,
}

/// A private heap has gone with all its blocks, which are still in the table.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct HeapDestroyed {
    pub header: Header,
    pub clock: Clock,
    pub heap: HeapId,
    pub _padding: u32,
}
