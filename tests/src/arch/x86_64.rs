//! The names of x86-64, and the jumps that a gate puts in its code.

use std::ops::Range;

pub const LOADER: &str = "ld-linux-x86-64.so.2";
/// The processor's name in Debian's packages, and in conda-forge's.
pub const DEBIAN: &str = "amd64";
pub(super) const CONDA: &str = "64";
/// The outermost function of a fiber that glibc's `makecontext` has made.
pub const FIBER_ENTRY: &str = "__start_context";
/// The outermost of CPython's functions that keeps a frame.
pub const PYTHON_MAIN: &str = "Py_BytesMain";
/// Whether a busy process that `--pid` names gets the gate without being asked.
pub const PATCHES_UNASKED: bool = true;

const JUMP: u8 = 0xe9;
const SHORT_JUMP: u8 = 0xeb;
const JUMP_BYTES: usize = 5;
/// Compilers align nothing to more than a cache line.
const MAX_PADDING_BYTES: usize = 64;

/// Whether a jump begins at this index of the code.
pub(crate) fn is_jump(code: &[u8], index: usize) -> bool {
    matches!(code[index], JUMP | SHORT_JUMP)
}

/// The length of the jump that the `later` code has at this index, if the `old` code had dead padding there.
pub(crate) fn jump_in_padding(old: &[u8], later: &[u8], index: usize) -> Option<usize> {
    (later[index] == JUMP && is_dead(old, index..index + JUMP_BYTES)).then_some(JUMP_BYTES)
}

/// Whether `place` lies inside a run of padding that follows a return or a jump, and that ends at an
/// aligned address.
fn is_dead(code: &[u8], place: Range<usize>) -> bool {
    let runs_past_the_place = |start: usize| {
        let mut ends = std::iter::successors(Some(start), |&at| Some(at + padding(&code[at..])?));
        ends.any(|end| end >= place.end && end % 8 == 0)
    };
    (place.start.saturating_sub(MAX_PADDING_BYTES)..=place.start)
        .any(|start| never_falls_through(&code[..start]) && runs_past_the_place(start))
}

/// Whether the code ends with a `ret`, or with a direct or an indirect `jmp`.
fn never_falls_through(code: &[u8]) -> bool {
    matches!(
        code,
        [.., 0xc3]
            | [.., SHORT_JUMP, _]
            | [.., JUMP, _, _, _, _]
            | [.., 0xff, 0x20..=0x27 | 0xe0..=0xe7]
            | [.., 0xff, 0x60..=0x67, _]
            | [.., 0xff, 0x25 | 0xa0..=0xa7, _, _, _, _]
    )
}

/// The length of the `nop` or `int3` with which the code begins, if it does.
fn padding(code: &[u8]) -> Option<usize> {
    match code {
        [0x66 | 0x2e, rest @ ..] => Some(1 + padding(rest)?),
        [0x90 | 0xcc, ..] => Some(1),
        [0x0f, 0x1f, 0x00, ..] => Some(3),
        [0x0f, 0x1f, 0x40, 0, ..] => Some(4),
        [0x0f, 0x1f, 0x44, 0, 0, ..] => Some(5),
        [0x0f, 0x1f, 0x80, 0, 0, 0, 0, ..] => Some(7),
        [0x0f, 0x1f, 0x84, 0, 0, 0, 0, 0, ..] => Some(8),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::is_dead;

    #[test]
    fn padding_is_dead_only_where_nothing_runs_into_it() {
        let after = |instruction: u8| [instruction, 0x0f, 0x1f, 0x80, 0, 0, 0, 0, 0x55, 0x55];
        let (ret, push) = (0xc3, 0x55);
        assert!(is_dead(&after(ret), 1..6) && is_dead(&after(ret), 3..8));
        assert!(!is_dead(&after(ret), 0..5) && !is_dead(&after(ret), 4..9));
        assert!(!is_dead(&after(push), 1..6));
    }
}
