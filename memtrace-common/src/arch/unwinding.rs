//! The parts of an unwinding step that are the same on every processor.

use bytemuck::{Pod, Zeroable};

use crate::memory::{Memory, Outcome, read};

/// A frame pointer further than this above the stack pointer is taken for some other value.
const MAX_FRAME_BYTES: u64 = 1 << 20;

/// How a walk came to a frame, which tells how much can be assumed of it.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct FrameEntry(pub(crate) u64);

impl FrameEntry {
    /// The frame is in a call of native code.
    pub const CALLING: Self = Self(0);
    /// The frame may be at any instruction.
    pub const INTERRUPTED: Self = Self(1);
    /// The frame is in a call of a function that a runtime has compiled or is interpreting.
    pub const CALLING_MANAGED: Self = Self(2);
}

/// A callee-saved register. Most frames save one and few need it, so it is read only on demand.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub(super) struct Lazy {
    word: u64,
    /// Nonzero if `word` is the value's address.
    is_address: u64,
}

impl Lazy {
    #[inline(always)]
    pub(super) fn known(word: u64) -> Self {
        Self { word, is_address: 0 }
    }

    #[inline(always)]
    pub(super) fn at(word: u64) -> Self {
        Self { word, is_address: 1 }
    }

    #[inline(always)]
    pub(super) fn get(self, memory: &impl Memory) -> Result<u64, Outcome> {
        if self.is_address == 0 { Ok(self.word) } else { read(memory, self.word) }
    }

    /// The value, if it can be the frame pointer of a frame whose stack pointer is `sp`.
    #[inline(always)]
    pub(super) fn frame_pointer(self, sp: u64, memory: &impl Memory) -> Result<u64, Outcome> {
        let pointer = self.get(memory)?;
        let is_plausible = pointer.wrapping_sub(sp) < MAX_FRAME_BYTES && pointer.is_multiple_of(8);
        if is_plausible { Ok(pointer) } else { Err(Outcome::NoRule) }
    }
}

/// The stack pointer that Go's `asmcgocall` has left. It has saved the goroutine at one address, and how
/// deep that goroutine's stack was at another.
#[inline(always)]
pub(super) fn goroutine_sp(
    goroutine_at: u64,
    depth_at: u64,
    memory: &impl Memory,
) -> Result<u64, Outcome> {
    /// The offset of `stack.hi` in Go's `g`.
    const STACK_TOP: u64 = 8;
    let saved = read(memory, depth_at)?;
    Ok(match read(memory, goroutine_at)? {
        // The call was made from the thread's own stack, which stays where it is.
        0 => saved,
        goroutine => read(memory, goroutine.wrapping_add(STACK_TOP))?.wrapping_sub(saved),
    })
}

/// In a test, memory is a list of addresses and their words.
#[cfg(test)]
impl<const N: usize> Memory for [(u64, u64); N] {
    fn read(&self, address: u64) -> Option<u64> {
        self.iter().find(|word| word.0 == address).map(|word| word.1)
    }
}
