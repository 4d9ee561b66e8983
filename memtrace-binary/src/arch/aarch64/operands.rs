//! Finds variables that have no symbols, through the functions that refer to them.

use super::effect::Effect;
use super::instructions;

/// The variables whose values the code at `address` reads or writes, in the order of its instructions.
pub(crate) fn variables(code: &[u8], address: u64) -> impl Iterator<Item = u64> {
    instructions(code, address).flat_map(|instruction| {
        let is_pair = match instruction.details.effect {
            Effect::Load(access) | Effect::Store(access) => access.registers[1].is_some(),
            _ => false,
        };
        let first = instruction.details.variable;
        first.into_iter().chain(first.filter(|_| is_pair).map(|it| it.wrapping_add(8)))
    })
}
