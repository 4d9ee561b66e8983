//! The keys and values of the maps that account for memory.

use bytemuck::{Pod, Zeroable};

use crate::period::Tick;
use crate::sampling::Weight;
use crate::shared::Shared;

/// Names a trace for as long as its store lasts.
pub type TraceId = u32;

/// A hash of a stack's frames.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct StackHash(pub u64);

impl StackHash {
    /// Stands for every stack whose frames did not reach userspace.
    pub const LOST: Self = Self(0);
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct BlockKey {
    pub trace: u64,
    pub address: u64,
}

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
    pub weight: Weight,
    pub born: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct StackKey {
    pub trace: u64,
    pub stack: StackHash,
}

/// A sum of weights that any CPU may add to. Userspace reads it as a [`Weight`].
#[repr(C)]
#[derive(Default)]
pub struct Tally {
    bytes: Shared,
    objects: Shared,
    variance: Shared,
}

impl Tally {
    #[inline(always)]
    pub fn add(&self, weight: Weight) {
        self.bytes.add(weight.bytes);
        self.objects.add(weight.objects);
        self.variance.add(weight.variance);
    }

    #[inline(always)]
    pub fn subtract(&self, weight: Weight) {
        self.bytes.subtract(weight.bytes);
        self.objects.subtract(weight.objects);
        self.variance.subtract(weight.variance);
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ChangeKey {
    pub stack: StackHash,
    pub trace: TraceId,
    /// The period in which the blocks were allocated, or [`ChangeKey::CPU`].
    pub born: Tick,
}

impl ChangeKey {
    /// In place of a birth: the change counts CPU samples, as objects allocated.
    pub const CPU: Tick = 0;
}

/// What happened in one tick to the blocks of one stack and period. Userspace reads it as two
/// [`Weight`]s.
#[repr(C)]
#[derive(Default)]
pub struct Change {
    pub allocated: Tally,
    pub freed: Tally,
}

/// The present tick, and which of the two maps of changes it fills. One word, so that a program
/// sees both from the same moment.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
pub struct Clock(pub u64);

impl Clock {
    pub fn new(tick: Tick) -> Self {
        Self(u64::from(tick) << 1)
    }

    #[inline(always)]
    pub fn tick(self) -> Tick {
        (self.0 >> 1) as Tick
    }

    #[inline(always)]
    pub fn side(self) -> usize {
        (self.0 & 1) as usize
    }

    /// Moves to `tick`, and to the other side.
    #[must_use]
    pub fn flipped(self, tick: Tick) -> Self {
        Self(Self::new(tick).0 | (!self.0 & 1))
    }
}
