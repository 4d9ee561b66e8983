//! The decoders for x86-64.

pub(crate) mod body;
pub(crate) mod branches;
pub(crate) mod cfi;
pub(crate) mod derive;
pub(crate) mod fiber;
mod instruction;
pub(crate) mod operands;
pub(crate) mod site;
