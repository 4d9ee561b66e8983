//! Where glibc and musl keep a thread's values of pthread keys.

use crate::arch::pthread::{GLIBC_FIRST_BLOCK, GUESSES, guess};
pub use crate::arch::pthread::{MAX_BYTES_ABOVE, MUSL_BYTES, MUSL_VALUES};
use crate::memory::Memory;

/// glibc's `struct pthread` has the values of 32 keys in `specific_1stblock`, and after those, in
/// `specific`, a pointer to each such block. Every value follows a sequence number. musl's has a pointer
/// to a plain array.
const GLIBC_KEYS_IN_BLOCK: u64 = 32;
const GLIBC_BLOCKS: u64 = GLIBC_FIRST_BLOCK + 16 * GLIBC_KEYS_IN_BLOCK;

/// Whether a `struct pthread` of glibc's lies at this address. It points to its own first block.
#[inline(always)]
pub(crate) fn is_glibc(thread: u64, memory: &impl Memory) -> bool {
    memory.read(thread.wrapping_add(GLIBC_BLOCKS)) == Some(thread.wrapping_add(GLIBC_FIRST_BLOCK))
}

/// The start of the `struct pthread` that has this `word` at `place`, if that is a pointer into itself which
/// gives it away. glibc's has the one to its first block, and musl's begins with its own address.
pub fn descriptor_marked_by(place: u64, word: u64) -> Option<u64> {
    let of_glibc = place.wrapping_sub(GLIBC_BLOCKS);
    [(of_glibc.wrapping_add(GLIBC_FIRST_BLOCK), of_glibc), (place, place)]
        .into_iter()
        .find_map(|(mark, start)| (word == mark).then_some(start))
}

/// What `pthread_getspecific` would give the thread whose `struct pthread` lies at `thread`. `None` if
/// the thread has set no key as high as this one.
#[inline(always)]
pub fn specific(thread: u64, key: u64, memory: &impl Memory) -> Option<u64> {
    let field = |offset: u64| memory.read(thread.wrapping_add(offset));
    let (values, offset) = if is_glibc(thread, memory) {
        let (block, index) = (key / GLIBC_KEYS_IN_BLOCK, key % GLIBC_KEYS_IN_BLOCK);
        (field(GLIBC_BLOCKS + 8 * block)?, 16 * index + 8)
    } else {
        (field(MUSL_VALUES)?, 8 * key)
    };
    // A read that fails costs a page fault, so a null pointer is not followed.
    (values != 0).then(|| memory.read(values.wrapping_add(offset)))?
}

/// What `pthread_self` would give the thread that has this thread pointer. A walk makes the guesses one by one
/// instead, since the verifier would follow a loop here through all the code that comes after it.
pub fn descriptor(thread_pointer: u64, memory: &impl Memory) -> Option<u64> {
    (0..GUESSES).find_map(|index| guess(thread_pointer, index, memory))
}
