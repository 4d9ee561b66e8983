//! Chooses the instruction of a function to probe.
//!
//! The kernel emulates a probed `push`, jump or call. Anything else it single-steps, which takes a
//! second trap and costs many times as much. So the probe goes on the first emulated instruction
//! that every call reaches exactly once, with the stack pointer untouched and the arguments at hand.

use std::collections::BTreeSet;

use iced_x86::{Code, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, Register};
use memtrace_common::probe::Argument;

use super::instruction::{copy, decode, written};

const ARGUMENT_REGISTERS: [Register; 6] =
    [Register::RDI, Register::RSI, Register::RDX, Register::RCX, Register::R8, Register::R9];
/// The general registers, in the order of the kernel's `pt_regs`.
const SAVED_REGISTERS: [Register; 15] = {
    use Register::{R8, R9, R10, R11, R12, R13, R14, R15, RAX, RBP, RBX, RCX, RDI, RDX, RSI};
    [R15, R14, R13, R12, RBP, RBX, R11, R10, R9, R8, RAX, RCX, RDX, RSI, RDI]
};
const MAX_INSTRUCTIONS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Choice<const N: usize> {
    pub(crate) address: u64,
    pub(crate) is_stepped: bool,
    /// The bytes that the function has pushed by then. A return probe needs that to be 0.
    pub(crate) pushed: u8,
    pub(crate) arguments: [Argument; N],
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
    let best = *choices.iter().find(|choice| choice.pushed == 0)?;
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
        wanted.map(|position| position.map(|position| vec![ARGUMENT_REGISTERS[position]]));
    let (mut factory, mut found, mut pushed) = (InstructionInfoFactory::new(), Vec::new(), 0);
    for instruction in decode(code, entry).take(MAX_INSTRUCTIONS) {
        let address = instruction.ip();
        if instruction.is_invalid() || !found.is_empty() && jump_targets.contains(&address) {
            break;
        }
        if instruction.mnemonic() == Mnemonic::Endbr64 {
            continue;
        }
        let Some(arguments) = locate(&holders) else { break };
        found.push(Choice { address, is_stepped: !is_emulated(&instruction), pushed, arguments });
        let written = written(&mut factory, &instruction);
        if instruction.code() == Code::Push_r64 {
            pushed = pushed.wrapping_add(8);
        } else if instruction.flow_control() != FlowControl::Next
            || written.contains(&Register::RSP)
            || keeps_first && written.contains(&ARGUMENT_REGISTERS[0])
        {
            break;
        }
        for registers in holders.iter_mut().flatten() {
            let copied_to = copy(&instruction).filter(|(_, from)| registers.contains(from));
            registers.retain(|register| !written.contains(register));
            registers.extend(copied_to.map(|(to, _)| to));
        }
    }
    found
}

fn locate<const N: usize>(holders: &[Option<Vec<Register>>; N]) -> Option<[Argument; N]> {
    let mut arguments = [Argument::ABSENT; N];
    for (argument, registers) in arguments.iter_mut().zip(holders) {
        if let Some(registers) = registers {
            let index =
                SAVED_REGISTERS.iter().position(|saved| registers.first() == Some(saved))?;
            *argument = Argument(index as u8 * 8);
        }
    }
    Some(arguments)
}

/// What `branch_setup_xol_ops` and `push_setup_xol_ops` accept on every kernel, in plain encodings.
fn is_emulated(instruction: &Instruction) -> bool {
    match instruction.code() {
        Code::Push_r64 => instruction.len() == 1 || instruction.op0_register() >= Register::R8,
        Code::Call_rel32_64 | Code::Jmp_rel32_64 | Code::Jmp_rel8_64 => true,
        _ => instruction.is_jcc_short_or_near(),
    }
}

#[cfg(test)]
mod tests {
    use super::super::instruction::hex;
    use super::*;

    const RDI: u8 = Argument::FIRST.0;
    const RSI: u8 = 104;

    /// The offset chosen, whether it is stepped, and where the first argument is.
    fn chosen(code: &str, jump_targets: &[u64]) -> (u64, bool, u8) {
        let [choice, _] =
            choose(&hex(code), 0, [Some(0)], false, &jump_targets.iter().copied().collect())
                .unwrap();
        (choice.address, choice.is_stepped, choice.arguments[0].0)
    }

    #[test]
    fn the_first_emulated_instruction_is_chosen() {
        assert_eq!(chosen("4154 55", &[]), (0, false, RDI), "push r12");
        assert_eq!(chosen("4885ff 7410", &[]), (3, false, RDI), "test rdi, rdi; je");
        assert_eq!(chosen("f30f1efa 53", &[]), (4, false, RDI), "endbr64; push rbx");
    }

    #[test]
    fn a_probe_that_must_have_no_return_probe_goes_on_another_instruction() {
        let other = |code| {
            let [_, other] = choose(&hex(code), 0, [Some(0)], false, &BTreeSet::new()).unwrap();
            (other.address, other.is_stepped, other.pushed)
        };
        assert_eq!(other("4154 55"), (2, false, 8), "push r12; push rbp");
        assert_eq!(other("4885ff 7410"), (0, true, 0), "test rdi, rdi; je");
    }

    #[test]
    fn an_argument_is_followed_to_another_register() {
        // mov rsi, rdi; mov rdi, [rax]; ja
        assert_eq!(chosen("4889fe 488b38 7710", &[]), (6, false, RSI));
    }

    #[test]
    fn the_entry_is_stepped_when_nothing_later_is_safe() {
        assert_eq!(chosen("4883c701 7410", &[]), (0, true, RDI), "add rdi, 1; je");
        assert_eq!(chosen("4883ec08 7410", &[]), (0, true, RDI), "sub rsp, 8; je");
        assert_eq!(chosen("4885ff 75fe", &[3]), (0, true, RDI), "a loop leads back to the jump");
        assert_eq!(chosen("f30f1efa 31c0 c3", &[]), (4, true, RDI), "endbr64; xor eax, eax; ret");
    }
}
