//! Where glibc and musl keep a thread's descriptor, a `struct pthread`, on arm64.

use crate::memory::Memory;
use crate::walk::pthread::is_glibc;

/// The offset of `specific_1stblock` in glibc's descriptor.
pub(crate) const GLIBC_FIRST_BLOCK: u64 = 0x110;
/// The offset of `tsd` in musl's descriptor.
pub const MUSL_VALUES: u64 = 0x70;

/// The thread-local variables lie between the descriptor and the top of its thread's stack. Few programs have
/// more of them than this.
pub const MAX_BYTES_ABOVE: u64 = 64 << 10;

/// How far the thread pointer lies after the start of musl's descriptor.
pub const MUSL_BYTES: u64 = 0xc8;
/// The size of glibc's descriptor differs between releases. It is one of so many multiples of 16.
const GLIBC_LEAST_BYTES: u64 = 0x6f0;
const GLIBC_SIZES: u64 = 20;

pub(crate) const GUESSES: u64 = 1 + GLIBC_SIZES;

/// The descriptor ends at the thread pointer, so its start is found by the pointers that it has to itself.
/// Returns that start, if the guess with this index is right.
#[inline(always)]
pub(crate) fn guess(thread_pointer: u64, index: u64, memory: &impl Memory) -> Option<u64> {
    let Some(size) = index.checked_sub(1) else {
        let of_musl = thread_pointer.wrapping_sub(MUSL_BYTES);
        return memory.read(of_musl).filter(|&first_word| first_word == of_musl);
    };
    let of_glibc = thread_pointer.wrapping_sub(GLIBC_LEAST_BYTES + 16 * size);
    is_glibc(of_glibc, memory).then_some(of_glibc)
}
