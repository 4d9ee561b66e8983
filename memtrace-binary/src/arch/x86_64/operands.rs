//! Finds variables that have no symbols, through the functions that refer to them.

use super::instructions;

/// The variables whose values the code at `address` reads or writes, in the order of its instructions.
pub(crate) fn variables(code: &[u8], address: u64) -> impl Iterator<Item = u64> {
    let accesses = instructions(code, address)
        .filter(|it| it.details.is_ip_rel_memory_operand() && it.taken_address.is_none());
    accesses.map(|it| it.details.ip_rel_memory_address())
}
