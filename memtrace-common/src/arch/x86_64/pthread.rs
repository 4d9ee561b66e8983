//! Where glibc and musl keep a thread's values of pthread keys on x86-64.

use crate::memory::Memory;

/// glibc's `struct pthread` has the values of 32 keys in `specific_1stblock`, and in `specific` a
/// pointer to each such block. Every value follows a sequence number.
const GLIBC_FIRST_BLOCK: u64 = 0x310;
const GLIBC_BLOCKS: u64 = 0x510;
const GLIBC_KEYS_IN_BLOCK: u64 = 32;
/// musl's `struct pthread` has a pointer to a plain array, in `tsd`.
const MUSL_VALUES: u64 = 0x80;

/// What `pthread_getspecific` would give the thread whose control block lies at `thread`. `None` if the
/// thread has set no key as high as this one.
#[inline(always)]
pub fn specific(thread: u64, key: u64, memory: &impl Memory) -> Option<u64> {
    let field = |offset: u64| memory.read(thread.wrapping_add(offset));
    let (values, offset) = if field(GLIBC_BLOCKS) == Some(thread.wrapping_add(GLIBC_FIRST_BLOCK)) {
        let (block, index) = (key / GLIBC_KEYS_IN_BLOCK, key % GLIBC_KEYS_IN_BLOCK);
        (field(GLIBC_BLOCKS + 8 * block)?, 16 * index + 8)
    } else {
        (field(MUSL_VALUES)?, 8 * key)
    };
    // A read that fails costs a page fault, so a null pointer is not followed.
    (values != 0).then(|| memory.read(values.wrapping_add(offset)))?
}
