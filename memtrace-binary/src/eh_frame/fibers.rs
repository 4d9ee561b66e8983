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
/// reaches to the next of the `boundaries`, which ascend. One that is known to be `without_caller` can
/// only be returned to, as glibc's `__startcontext` is on arm64.
pub(super) fn rows(
    elf: &Elf<'_>,
    candidates: &[u64],
    without_caller: &[u64],
    boundaries: &[u64],
) -> Vec<(u64, Rule)> {
    let code = |from: u64, to: u64, most: u64| {
        (to - from <= most).then(|| elf.bytes_from(from).get(..(to - from) as usize))?
    };
    let index = |start: u64| boundaries.binary_search(&start).ok();
    let exit = |start: u64, kind: DeadEnd| {
        let before = code(*boundaries[..index(start)?].last()?, start, MAX_NEIGHBOUR_BYTES)?;
        is_last_byte_free(before, kind).then_some((start - 1, BEFORE_FIBER_EXIT))
    };
    let row = |&start: &u64| {
        let end = *boundaries.get(index(start)? + 1)?;
        match dead_end(code(start, end, MAX_DEAD_END_BYTES)?, start)? {
            DeadEnd::Trampoline => Some((start, Rule::new(Cfa::OUTERMOST, 0))),
            kind @ (DeadEnd::Frameless | DeadEnd::Ordinary) => exit(start, kind),
        }
    };
    let exits = without_caller.iter().filter_map(|&start| exit(start, DeadEnd::Ordinary));
    candidates.iter().filter_map(row).chain(exits).collect()
}
