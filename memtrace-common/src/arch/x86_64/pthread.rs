//! Where glibc and musl keep a thread's descriptor, a `struct pthread`, on x86-64.

use crate::memory::Memory;

/// The offset of `specific_1stblock` in glibc's descriptor.
pub(crate) const GLIBC_FIRST_BLOCK: u64 = 0x310;
/// The offset of `tsd` in musl's descriptor.
pub const MUSL_VALUES: u64 = 0x80;
/// How far the thread pointer lies after the start of musl's descriptor.
pub const MUSL_BYTES: u64 = 0;

/// The thread-local variables lie below the descriptor, which is at the very top of its thread's stack.
pub const MAX_BYTES_ABOVE: u64 = 0;

/// The thread pointer is the address of the descriptor, so the first guess is right.
pub(crate) const GUESSES: u64 = 1;

#[inline(always)]
pub(crate) fn guess(thread_pointer: u64, _index: u64, _: &impl Memory) -> Option<u64> {
    Some(thread_pointer)
}
