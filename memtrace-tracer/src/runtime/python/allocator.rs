//! What is known of the allocator from which an interpreter takes its objects.

use std::ops::Range;

use memtrace_binary::Binary;
use memtrace_common::address::{Address, Bias};
use memtrace_common::arch::syscall;
use memtrace_common::event::Mapping as Call;

use super::layout::Layout;

/// A `PyMemAllocatorEx` is a context and four functions.
const TABLE_BYTES: u64 = 40;
/// This is `SMALL_REQUEST_THRESHOLD`.
const LARGEST_SMALL_OBJECT: u32 = 512;
/// The interpreter's mimalloc maps this much at a time, or more.
const LEAST_MIMALLOC_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ObjectAllocator {
    tables: [Address; 3],
    /// There is none where the interpreter has a mimalloc in place of pymalloc.
    arena_bytes: Option<u64>,
}

impl ObjectAllocator {
    /// `None` unless the binary holds an interpreter whose layout is known.
    pub(crate) fn of(binary: &Binary, bias: Bias) -> Option<Self> {
        let interpreter = binary.python()?;
        let layout = Layout::of(interpreter, bias)?;
        let tables = match layout.runtime_allocators {
            Some(offset) => {
                let first = bias.apply(interpreter.runtime?) + offset;
                [0, 1, 2].map(|index| first + index * TABLE_BYTES)
            }
            None => interpreter.allocator_tables?.map(|table| bias.apply(table)),
        };
        Some(Self { tables, arena_bytes: layout.arena_bytes })
    }

    /// The tables of functions for the raw, the mem and the object domain.
    pub(crate) fn tables(&self) -> [Address; 3] {
        self.tables
    }

    /// The allocator leaves any request for more bytes than this to `malloc`.
    pub(crate) fn largest(&self) -> Option<u32> {
        self.arena_bytes.map(|_| LARGEST_SMALL_OBJECT)
    }

    /// Whether the allocator maps its memory a little at a time, as it needs it.
    pub(crate) fn maps_as_it_grows(&self) -> bool {
        self.arena_bytes.is_some()
    }

    /// The sizes that an arena may have.
    pub(crate) fn arena_sizes(&self) -> Range<u64> {
        self.arena_bytes.map_or(LEAST_MIMALLOC_BYTES..u64::MAX, |bytes| bytes..bytes + 1)
    }

    /// Whether a call that the interpreter itself has made is one for an arena.
    pub(crate) fn is_arena(&self, call: &Call) -> bool {
        let [_, length, _, flags, _] = call.arguments;
        let private = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS) as u64;
        call.number == syscall::MMAP
            && flags & private == private
            && self.arena_sizes().contains(&length)
    }
}
