//! Chooses the instruction of a function to probe.
//!
//! The kernel emulates a few kinds of probed instruction, such as jumps. Anything else it single-steps,
//! which takes a second trap and costs many times as much. So the probe goes on the first emulated
//! instruction that every call reaches exactly once, with the arguments at hand, and with the stack
//! pointer and the return address untouched.

use std::collections::BTreeSet;

use memtrace_common::probe::Argument;

use super::Flow;
use crate::arch::{self, probe};

const MAX_INSTRUCTIONS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Choice<const N: usize> {
    pub(crate) address: u64,
    pub(crate) is_stepped: bool,
    /// The bytes that the function has pushed by then.
    pub(crate) pushed: u8,
    /// Whether the function has neither pushed anything nor used its return address by then.
    pub(crate) allows_return_probe: bool,
    pub(crate) arguments: [Argument; N],
}

/// What an instruction does to the things that a probe after it would read.
pub(crate) struct Passage {
    pub(crate) pushed: u8,
    /// The instruction signs or copies the return address, which is then too late to replace.
    pub(crate) uses_return_address: bool,
    pub(crate) written: Vec<Argument>,
    /// The destination and the source, if the instruction copies a register.
    pub(crate) copy: Option<(Argument, Argument)>,
}

/// Returns the best instruction for a probe that comes with a return probe, and the best other one. The
/// two are the same only if there is no other. `None` if there is no code.
///
/// `wanted` gives the position of each argument that the probe reads. With `keeps_first`, the first
/// argument must still be in its own register too.
pub(crate) fn choose<const N: usize>(
    code: &[u8],
    entry: u64,
    wanted: [Option<usize>; N],
    keeps_first: bool,
    jump_targets: &BTreeSet<u64>,
) -> Option<[Choice<N>; 2]> {
    let mut choices = candidates(code, entry, wanted, keeps_first, jump_targets);
    choices.sort_by_key(|choice| choice.is_stepped);
    let best = *choices.iter().find(|choice| choice.allows_return_probe)?;
    Some([best, choices.into_iter().find(|&other| other != best).unwrap_or(best)])
}

fn candidates<const N: usize>(
    code: &[u8],
    entry: u64,
    wanted: [Option<usize>; N],
    keeps_first: bool,
    jump_targets: &BTreeSet<u64>,
) -> Vec<Choice<N>> {
    // The registers that hold each argument.
    let mut holders =
        wanted.map(|position| vec![position.map_or(Argument::ABSENT, probe::argument_register)]);
    let (mut found, mut pushed, mut allows_return_probe) = (Vec::new(), 0_u8, true);
    for instruction in arch::instructions(code, entry).take(MAX_INSTRUCTIONS) {
        let address = instruction.address;
        let is_loop = !found.is_empty() && jump_targets.contains(&address);
        if instruction.flow == Flow::Stop || is_loop || holders.iter().any(Vec::is_empty) {
            break;
        }
        if probe::can_be_probed(&instruction) && !instruction.is_landing_pad {
            let (is_stepped, arguments) =
                (!probe::is_emulated(&instruction), holders.each_ref().map(|it| it[0]));
            found.push(Choice { address, is_stepped, pushed, allows_return_probe, arguments });
        }
        let Some(passage) = probe::passage(&instruction) else { break };
        let Some(deeper) = pushed.checked_add(passage.pushed) else { break };
        if instruction.flow != Flow::Next
            || keeps_first && passage.written.contains(&Argument::FIRST)
        {
            break;
        }
        pushed = deeper;
        allows_return_probe &= pushed == 0 && !passage.uses_return_address;
        for registers in &mut holders {
            let copied_to = passage.copy.filter(|(_, from)| registers.contains(from));
            registers.retain(|register| !passage.written.contains(register));
            registers.extend(copied_to.map(|(to, _)| to));
        }
    }
    found
}
