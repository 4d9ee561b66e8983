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
