//! The keys and values of the maps that account for memory. The kernel knows a trace by its number,
//! and counts time in seconds since the Unix epoch.

use bytemuck::{Pod, Zeroable};

use crate::sampling::RawWeight;
use crate::shared::Shared;

/// A hash of a stack's frames.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct StackHash(pub u64);

impl StackHash {
    /// Stands for every stack whose frames did not reach userspace.
    pub const LOST: Self = Self(0);
    /// Userspace puts this in place of each stack through which CPython maps an arena.
    pub const PYTHON_ARENAS: Self = Self(1);
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct BlockKey {
    pub trace: u64,
    pub address: u64,
}

/// How many blocks the table holds before userspace has enlarged it.
pub const FEW_BLOCKS: u32 = 1 << 17;
/// How many changes each of the larger maps for a tick's changes holds.
pub const MANY_CHANGES: u32 = 1 << 17;
pub const FILTER_ENTRIES: u32 = 1 << 15;

impl BlockKey {
    #[inline(always)]
    pub fn filter_index(self) -> u32 {
        ((self.address ^ self.trace).wrapping_mul(0x9e37_79b9_7f4a_7c15)
            >> (64 - FILTER_ENTRIES.ilog2())) as u32
    }
}

/// A recorded allocation that has not been freed.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Block {
    pub stack: StackHash,
    pub weight: RawWeight,
    pub born: u32,
    pub heap: HeapId,
}

/// Numbers a trace's private heaps: those that a program makes for itself, as with `mi_heap_new`, and
/// can destroy with all their blocks. An address would not do, since the next heap often gets the same.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct HeapId(pub u32);

impl HeapId {
    /// The block is not known to lie in a private heap.
    pub const NONE: Self = Self(0);
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct StackKey {
    pub trace: u64,
    pub stack: StackHash,
}

/// A sum of weights that any CPU may add to. Userspace reads it as a [`RawWeight`].
#[repr(C)]
#[derive(Default)]
pub struct Tally {
    bytes: Shared,
    objects: Shared,
    variance: Shared,
}

impl Tally {
    #[inline(always)]
    pub fn add(&self, weight: RawWeight) {
        self.bytes.add(weight.bytes);
        self.objects.add(weight.objects);
        // An exact weight has no variance, and an atomic addition costs more than this test.
        if weight.variance != 0 {
            self.variance.add(weight.variance);
        }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ChangeKey {
    pub stack: StackHash,
    pub trace: u32,
    /// The second in which the blocks were allocated, or [`ChangeKey::CPU`].
    pub born: u32,
}

impl ChangeKey {
    /// Stands in place of a birth for a change that counts CPU samples, as objects allocated.
    pub const CPU: u32 = 0;
}

/// Rounds the birth of an old block down, so that the frees of many old blocks share one key.
///
/// The store keeps history in periods that widen with age. This rounding never leaves the period
/// that holds `born`, and the tracer has a test of that.
#[inline(always)]
pub fn round_birth(born: u32, now: u32) -> u32 {
    let age = now.saturating_sub(born);
    // A period ends before the last 300 seconds begin, so it spans only the bits below the highest
    // in which the birth differs from that second.
    let differing = born ^ now.saturating_sub(300).max(born);
    let mut mask = (differing.min(age / 9) / 2).min((1 << 24) - 1);
    // BPF has no instruction that finds the highest bit, so that bit is smeared downward.
    for shift in [1, 2, 4, 8, 16] {
        mask |= mask >> shift;
    }
    born & !mask
}

/// What happened in one tick to the blocks of one stack and period. Userspace reads it as two
/// [`RawWeight`]s.
#[repr(C)]
#[derive(Default)]
pub struct Change {
    pub allocated: Tally,
    pub freed: Tally,
}

/// The present second, and which of the two maps of changes it fills. It is one word, so that a program
/// sees both from the same moment.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
pub struct Clock(pub u64);

impl Clock {
    pub fn new(second: u32) -> Self {
        Self(u64::from(second) << 1)
    }

    #[inline(always)]
    pub fn second(self) -> u32 {
        (self.0 >> 1) as u32
    }

    #[inline(always)]
    pub fn side(self) -> usize {
        (self.0 & 1) as usize
    }

    /// Moves to `second`, and to the other side.
    #[must_use]
    pub fn flipped(self, second: u32) -> Self {
        Self(Self::new(second).0 | (!self.0 & 1))
    }
}
