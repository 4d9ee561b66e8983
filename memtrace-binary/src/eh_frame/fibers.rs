//! The rows that end a walk at the entry of a fiber or a coroutine.

use memtrace_common::arch::{Cfa, Rule};

use crate::code::fiber::{DeadEnd, dead_end, is_last_byte_free};
use crate::elf::Elf;

/// The code that begins or ends a fiber is never longer than this.
pub(super) const MAX_DEAD_END_BYTES: u64 = 256;
/// The function before such code is decoded only if it is no longer than this.
const MAX_NEIGHBOUR_BYTES: u64 = 64 << 10;

/// The rule for the byte before a function to which a fiber returns when it is done. A walk looks up
/// each return address one byte early, so that is where it arrives. The step ignores `extra`, which
/// tells the naming that the frame belongs to the function that follows.
pub(crate) const BEFORE_FIBER_EXIT: Rule = Rule { extra: 1, ..Rule::new(Cfa::OUTERMOST, 0) };

/// The rows for those of the functions at `candidates` that begin or end fibers. Each function
/// reaches to the next of the `boundaries`, which ascend.
pub(super) fn rows(elf: &Elf<'_>, candidates: &[u64], boundaries: &[u64]) -> Vec<(u64, Rule)> {
    let code = |from: u64, to: u64, most: u64| {
        (to - from <= most).then(|| elf.bytes_from(from).get(..(to - from) as usize))?
    };
    let row = |&start: &u64| {
        let index = boundaries.binary_search(&start).ok()?;
        match dead_end(code(start, *boundaries.get(index + 1)?, MAX_DEAD_END_BYTES)?, start)? {
            DeadEnd::Trampoline => Some((start, Rule::new(Cfa::OUTERMOST, 0))),
            kind @ (DeadEnd::Frameless | DeadEnd::Ordinary) => {
                let before = code(*boundaries[..index].last()?, start, MAX_NEIGHBOUR_BYTES)?;
                is_last_byte_free(before, kind).then_some((start - 1, BEFORE_FIBER_EXIT))
            }
        }
    };
    candidates.iter().filter_map(row).collect()
}
