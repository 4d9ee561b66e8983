//! What a probe means. Each probe carries this as its 64-bit cookie, so one program serves every
//! function of every allocator.

use bitflags::bitflags;
use bytemuck::{Pod, Zeroable};

use crate::address::FileOffset;
use crate::arch;
use crate::trace::Slot;

/// What is happening when a probe fires.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Role(pub u8);

impl Role {
    /// A call that frees `pointer`.
    pub const FREE: Self = Self(0);
    /// A call that returns a new block, in place of `pointer` if it has one.
    pub const ALLOCATE: Self = Self(1);
    /// A call that stores a new block at `pointer`, and returns zero if it did.
    pub const ALLOCATE_INTO: Self = Self(2);
    /// A call that resizes `pointer` where it lies, by up to `count` more than `size`, and returns
    /// the usable size.
    pub const RESIZE_IN_PLACE: Self = Self(3);
    /// The kernel's return probe: the function has just returned.
    pub const RETURNED: Self = Self(4);
    /// A `ret` instruction or a tail call: the function is about to return `pointer`.
    pub const RET: Self = Self(5);
    /// The gate is about to have the sampled block `pointer` resized.
    pub const GATE_TAKE: Self = Self(6);
    /// The gate is about to return from a call. Its registers hold the new block if that was sampled, its
    /// size, an [`OldBlock`], its private heap or 0, and the interval.
    pub const GATE_SAMPLE: Self = Self(7);
    /// A call that returns a new copy of a string, or of its first `count` bytes.
    pub const DUPLICATE: Self = Self(8);
    /// A call that returns a new string, unless `count` is a buffer to put it in, as with `realpath`.
    pub const RESOLVE: Self = Self(9);
    /// A call that frees the private heap at `pointer`, and every block in it.
    pub const DESTROY_HEAP: Self = Self(10);
    /// A call that frees the private heap at `pointer`, and leaves its blocks to the default heap.
    pub const DELETE_HEAP: Self = Self(11);
    /// A call after which blocks can be taken from a private heap without naming it.
    pub const SHARE_HEAP: Self = Self(12);
    /// The gate has met one of those three calls, and holds its role in a register.
    pub const GATE_HEAP: Self = Self(13);

    /// Whether a function with this role returns a block, so that its end must be seen too.
    pub fn allocates(self) -> bool {
        !matches!(self, Self::FREE | Self::DESTROY_HEAP | Self::DELETE_HEAP | Self::SHARE_HEAP)
    }
}

/// What became of the block that the gate took; 0 if it took none.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct OldBlock(pub u64);

impl OldBlock {
    pub const RELEASED: Self = Self(1);
    pub const KEPT: Self = Self(2);
}

#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Flags(u8);

bitflags! {
    impl Flags: u8 {
        /// The function calls no other probed function, so an unsampled call needs no more watching.
        const LEAF = 1;
        /// The result is seen at the function's `ret` instructions, not by a return probe.
        const ENDS_AT_RET = 2;
        /// The kernel must single-step the probed instruction, at the price of a second trap.
        const STEPPED = 4;
        /// The first argument is the private heap that the block is taken from.
        const IN_HEAP = 8;
        /// The gate lies in front of CPython's allocator, which passes some calls on to `malloc`.
        const PYTHON_OBJECTS = 16;
        /// The kernel has the probed instruction make a system call, which costs less than a trap.
        const CALLED = 32;
        /// The size is a number of words, of eight bytes each.
        const IN_WORDS = 64;
    }
}

/// Where an argument is when the probe fires: a byte offset into the kernel's `pt_regs`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Argument(pub u8);

impl Argument {
    pub const ABSENT: Self = Self(u8::MAX);
    pub const FIRST: Self = Self(arch::FIRST_ARGUMENT_OFFSET);
    pub const RESULT: Self = Self(arch::RESULT_OFFSET);
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Probe {
    pub slot: Slot,
    pub role: Role,
    pub flags: Flags,
    pub pointer: Argument,
    pub size: Argument,
    /// What `size` is multiplied by.
    pub count: Argument,
    /// How far the function has moved the stack pointer when the probe fires.
    pub pushed: u8,
}

impl Probe {
    /// A probe with no arguments, which belongs to no trace yet.
    pub const fn new(role: Role, flags: Flags) -> Self {
        Self {
            slot: Slot(0),
            role,
            flags,
            pointer: Argument::ABSENT,
            size: Argument::ABSENT,
            count: Argument::ABSENT,
            pushed: 0,
        }
    }

    #[inline(always)]
    pub fn from_cookie(cookie: u64) -> Self {
        bytemuck::cast(cookie)
    }

    pub fn cookie(mut self, slot: Slot) -> u64 {
        self.slot = slot;
        bytemuck::cast(self)
    }
}

/// A probe and its place in a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Site {
    pub offset: FileOffset,
    pub probe: Probe,
}
