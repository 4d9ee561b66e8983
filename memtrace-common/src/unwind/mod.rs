//! Walking a user stack, one frame at a time. The kernel runs this step, and so does userspace, for
//! stacks that the kernel hands over and in tests.

mod frame;
pub mod hotspot;
mod x86_64;

pub use frame::{CodeRange, Frame, ModuleId};
pub use x86_64::{Arrival, Cfa, Registers, Rule, Saved};

/// The deepest user stack that is kept whole. A deeper one loses its outermost frames.
pub const MAX_FRAMES: usize = 256;
/// The most kernel frames in a CPU sample.
pub const MAX_KERNEL_FRAMES: usize = 48;

/// How a walk ended.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// It reached the entry of the program or of its thread.
    Complete,
    TooDeep,
    /// The stack could not be read, perhaps because it is swapped out.
    Unreadable,
    /// The code has no usable table, and no frame pointer leads out of it.
    NoRule,
    /// The code was mapped a moment ago, and its table has not arrived.
    NewCode,
}

impl Outcome {
    pub fn from_code(code: u64) -> Self {
        [Self::Complete, Self::TooDeep, Self::Unreadable, Self::NewCode]
            .into_iter()
            .find(|&outcome| outcome as u64 == code)
            .unwrap_or(Self::NoRule)
    }
}

/// The memory of the thread being walked.
pub trait Memory {
    fn read(&self, address: u64) -> Option<u64>;

    /// Reads a return address, which a return probe may have replaced.
    #[inline(always)]
    fn read_return_address(&self, address: u64) -> Option<u64> {
        self.read(address)
    }
}
