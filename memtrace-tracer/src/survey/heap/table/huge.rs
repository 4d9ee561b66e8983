//! Room for the tables that a scan reads at random.

use crate::target::page_bytes;

/// A smaller table gains little, and a huge page would be much of its memory.
const MIN_BYTES: usize = 8 << 20;

/// An empty vector that asks for huge pages. In small ones nearly every read of a large table would miss the
/// processor's cache of page tables too, which in a virtual machine costs more than the read.
pub(in crate::survey) fn table<T>(capacity: usize) -> Vec<T> {
    let mut table = Vec::<T>::with_capacity(capacity);
    let (bytes, lead) = (capacity * size_of::<T>(), table.as_ptr().addr() % page_bytes() as usize);
    if bytes >= MIN_BYTES {
        let start = table.as_mut_ptr().wrapping_byte_sub(lead).cast();
        // SAFETY: this advice changes no contents, and the pages are mapped since the vector lies in them.
        unsafe { libc::madvise(start, lead + bytes, libc::MADV_HUGEPAGE) };
    }
    table
}
