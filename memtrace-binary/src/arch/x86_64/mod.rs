//! The decoders for x86-64.

pub(crate) mod branches;
pub(crate) mod cfi;
pub(crate) mod frame;
pub(crate) mod go;
mod instruction;
pub(crate) mod operands;
pub(crate) mod padding;
pub(crate) mod probe;

pub(crate) use self::instruction::{Details, instructions};
use crate::machine::Machine;

pub(crate) const MACHINE: Machine = Machine::X86_64;

/// The code to which glibc's fibers return.
pub(crate) mod fiber {
    pub(crate) const GLIBC_EXIT: &[u8] = b"__start_context";

    /// That function makes real calls in every release.
    pub(crate) fn exits_by_tail_calls(_code: &[u8]) -> bool {
        false
    }
}
