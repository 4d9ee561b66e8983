//! The code to which glibc's fibers return.

pub(crate) const GLIBC_EXIT: &[u8] = b"__startcontext";

/// Whether this function is that of glibc 2.36, which calls nothing and ends with tail calls.
///
/// It is `mov x0, x19; cbnz x0, setcontext; b exit`, after a `nop` or a `bti`. A function that was called could
/// not know what `x19` holds, but `makecontext` has put the next context there.
pub(crate) fn exits_by_tail_calls(code: &[u8]) -> bool {
    let &[_, a, b, c] = code.as_chunks().0 else { return false };
    let [copy, branch, jump] = [a, b, c].map(u32::from_le_bytes);
    copy == 0xaa13_03e0 && branch & 0xff00_001f == 0xb500_0000 && jump >> 26 == 0b00_0101
}
