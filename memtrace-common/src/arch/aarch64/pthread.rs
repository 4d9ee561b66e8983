//! Where glibc and musl keep a thread's descriptor, a `struct pthread`, on arm64.

use crate::memory::Memory;
use crate::walk::pthread::is_glibc;

/// The offset of `specific_1stblock` in glibc's descriptor.
pub(crate) const GLIBC_FIRST_BLOCK: u64 = 0x110;
/// The offset of `tsd` in musl's descriptor.
pub(crate) const MUSL_VALUES: u64 = 0x70;

const MUSL_BYTES: u64 = 0xc8;
/// The size of glibc's descriptor differs between releases. It is one of so many multiples of 16.
const GLIBC_LEAST_BYTES: u64 = 0x6f0;
const GLIBC_SIZES: u64 = 20;

/// The descriptor ends at the thread pointer, so its start is found by the pointers that it has to itself.
#[inline(always)]
pub(crate) fn descriptor(thread_pointer: u64, memory: &impl Memory) -> Option<u64> {
    let of_musl = thread_pointer.wrapping_sub(MUSL_BYTES);
    if memory.read(of_musl)? == of_musl {
        return Some(of_musl);
    }
    let start = |size: u64| thread_pointer.wrapping_sub(GLIBC_LEAST_BYTES + 16 * size);
    (0..GLIBC_SIZES).map(start).find(|&thread| is_glibc(thread, memory))
}
