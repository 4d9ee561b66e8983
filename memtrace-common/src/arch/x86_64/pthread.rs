//! Where glibc and musl keep a thread's descriptor, a `struct pthread`, on x86-64.

use crate::memory::Memory;

/// The offset of `specific_1stblock` in glibc's descriptor.
pub(crate) const GLIBC_FIRST_BLOCK: u64 = 0x310;
/// The offset of `tsd` in musl's descriptor.
pub(crate) const MUSL_VALUES: u64 = 0x80;

/// The thread pointer is the address of the descriptor.
#[inline(always)]
pub(crate) fn descriptor(thread_pointer: u64, _: &impl Memory) -> Option<u64> {
    Some(thread_pointer)
}
