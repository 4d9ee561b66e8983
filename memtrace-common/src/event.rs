//! What the kernel tells userspace through the ring buffer. Every record starts with a [`Header`].

use bytemuck::{Pod, Zeroable};

use crate::ledger::{ChangeKey, Clock, StackHash, TraceId};
use crate::sampling::Weight;
use crate::unwind::Registers;

pub const RING_BYTES: usize = 8 << 20;
/// The longest path of a library that an event can carry.
pub const PATH_BYTES: usize = 768;
/// SIGURG, which stops a launched command when it maps a library.
pub const HOLD_SIGNAL: u32 = 23;

/// No status has these bits.
pub const OOM_KILLED: u32 = 1 << 31;

#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Kind(u32);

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
    pub const ANCHOR_EXIT: Self = Self(8);
    /// A [`Change`].
    pub const CHANGE: Self = Self(9);
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Header {
    pub kind: Kind,
    pub trace: TraceId,
}

/// A stack seen for the first time.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Stack {
    pub header: Header,
    pub hash: StackHash,
    /// An [`Outcome`](crate::unwind::Outcome).
    pub outcome: u64,
}

/// A stack that runs through code whose table has not arrived, for userspace to walk.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Snapshot {
    pub header: Header,
    /// Chosen at random, since the frames are unknown.
    pub hash: StackHash,
    pub registers: Registers,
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
}

/// The x86-64 numbers of the system calls that a [`Mapping`] reports.
pub mod syscall {
    pub const MMAP: u64 = 9;
    pub const MPROTECT: u64 = 10;
    pub const MUNMAP: u64 = 11;
    pub const BRK: u64 = 12;
    pub const MREMAP: u64 = 25;
    pub const PKEY_MPROTECT: u64 = 329;
}

/// Executable memory was mapped. The event names the file, because the mapping may be gone before
/// userspace could look it up.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Code {
    pub header: Header,
    /// The trace's `code_mapped`, with this mapping counted.
    pub serial: u64,
    pub start: u64,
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

/// A change that the maps of changes had no room for.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Change {
    pub header: Header,
    pub clock: Clock,
    pub key: ChangeKey,
    pub weight: Weight,
    pub is_free: u64,
}
