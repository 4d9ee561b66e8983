//! The decoders for arm64.

pub(crate) mod branches;
pub(crate) mod cfi;
mod effect;
pub(crate) mod fiber;
pub(crate) mod frame;
pub(crate) mod go;
mod instruction;
pub(crate) mod operands;
pub(crate) mod probe;

pub(crate) use self::instruction::{Details, instructions};
use crate::machine::Machine;

pub(crate) const MACHINE: Machine = Machine::Arm64;

pub(crate) mod padding {
    /// A jump fits in place of any instruction, so none need go through padding.
    pub(crate) fn places_for_jumps(_code: &[u8], _address: u64) -> Vec<u64> {
        Vec::new()
    }
}
