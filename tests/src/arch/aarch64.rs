//! The names of arm64, and the jumps that a gate puts in its code.

pub const LOADER: &str = "ld-linux-aarch64.so.1";
/// The processor's name in Debian's packages, and in conda-forge's.
pub const DEBIAN: &str = "arm64";
pub(super) const CONDA: &str = "aarch64";
/// The outermost function of a fiber that glibc's `makecontext` has made.
pub const FIBER_ENTRY: &str = "__startcontext";
/// The outermost of CPython's functions that keeps a frame: in 3.13, `Py_BytesMain` ends with a tail call.
pub const PYTHON_MAIN: &str = "Py_RunMain";
/// Whether a busy process that `--pid` names gets the gate without being asked.
pub const PATCHES_UNASKED: bool = false;

/// Whether the byte at this index of the code is a part of a `b`.
pub(crate) fn is_jump(code: &[u8], index: usize) -> bool {
    code[index | 3] >> 2 == 0b00_0101
}

/// A gate leaves no jumps in padding here.
pub(crate) fn jump_in_padding(_old: &[u8], _later: &[u8], _index: usize) -> Option<usize> {
    None
}
