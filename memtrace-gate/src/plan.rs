//! What a gate must do for one library, wherever that library is loaded.

use std::ops::Range;

use memtrace_common::probe::Role;

use crate::arch::Prologue;
use crate::layout::CallFlags;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Free,
    /// A function that does something to a whole private heap. Every call is reported, with this role.
    OnHeap(Role),
    Allocate,
    AllocateInto,
    /// `strdup`, or with a `count`, `strndup`.
    Duplicate,
    /// `realpath`, whose `count` is the caller's buffer. The path as given stands in for the result's length.
    Resolve,
    Resize,
    ResizeInPlace,
    /// `operator new`, with the `malloc` or `memalign` of the same heap.
    New {
        substitute: u64,
        is_aligned: bool,
        /// The function replaces a block, which counts as freed even if the call then throws.
        is_resize: bool,
    },
}

#[derive(Clone, Debug)]
pub struct GatedFunction {
    pub prologue: Prologue,
    pub operation: Operation,
    /// The positions of the arguments whose product is the size.
    pub size: usize,
    pub count: Option<usize>,
    /// The size is a number of words, of eight bytes each. There is no count then.
    pub is_in_words: bool,
    /// The first argument is a private heap, and any block or string is the second.
    pub is_in_heap: bool,
    /// The function may hand the call to another gated function by a jump, which leaves no sign on the stack.
    pub jumps_to_another: bool,
    /// The function passes a larger request, or an empty one, on to an allocator that counts it.
    pub largest: Option<u32>,
}

impl GatedFunction {
    /// What its stub tells `gate.s` about it.
    pub fn flags(&self) -> CallFlags {
        let mut flags = match self.operation {
            Operation::Resize => CallFlags::RESIZES,
            Operation::ResizeInPlace => CallFlags::RESIZES | CallFlags::IN_PLACE,
            Operation::AllocateInto => CallFlags::STORES,
            Operation::New { is_aligned: false, .. } => CallFlags::THROWS,
            Operation::New { is_aligned: true, .. } => CallFlags::THROWS | CallFlags::SWAPS,
            Operation::Allocate | Operation::Duplicate | Operation::Resolve => CallFlags::empty(),
            Operation::Free | Operation::OnHeap(_) => CallFlags::empty(),
        };
        flags.set(CallFlags::IN_HEAP, self.is_in_heap);
        flags
    }
}

/// A library's gate, in the library's own addresses.
#[derive(Clone, Debug, Default)]
pub struct GatePlan {
    pub functions: Vec<GatedFunction>,
    /// The code of the functions that allocate.
    pub allocator_code: Vec<Range<u64>>,
}
