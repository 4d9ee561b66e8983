//! What is learned by following a file's instructions. The decoding itself is in `arch`.

pub(crate) mod body;
pub(crate) mod derive;
pub(crate) mod fiber;
pub(crate) mod site;

use crate::arch::Details;

pub(crate) struct Instruction {
    pub(crate) address: u64,
    pub(crate) end: u64,
    pub(crate) flow: Flow,
    /// Where a call, a jump or a branch leads.
    pub(crate) target: Option<Target>,
    /// An address that the instruction puts in a register, which may be a function's.
    pub(crate) taken_address: Option<u64>,
    pub(crate) is_padding: bool,
    /// The instruction only marks a place where an indirect branch may land.
    pub(crate) is_landing_pad: bool,
    pub(crate) details: Details,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flow {
    Next,
    Call,
    Jump,
    /// A jump that is taken only under a condition.
    Branch,
    Return,
    /// A trap, or bytes that are no instruction.
    Stop,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Target {
    Address(u64),
    /// The target is read from the word at this address, which is a slot of the global offset table.
    Slot(u64),
    /// The target is in a register, as for a jump table.
    Unknown,
}

impl Instruction {
    /// Where a direct call, jump or branch leads.
    pub(crate) fn direct_target(&self) -> Option<u64> {
        match self.target? {
            Target::Address(address) => Some(address),
            Target::Slot(_) | Target::Unknown => None,
        }
    }
}

/// Where the conditional jumps of the code at `address` lead.
pub(crate) fn branch_targets(code: &[u8], address: u64) -> impl Iterator<Item = u64> {
    let branches = crate::arch::instructions(code, address).filter(|it| it.flow == Flow::Branch);
    branches.filter_map(|it| it.direct_target())
}
