//! What the kernel does with a uprobe on each instruction of x86-64.

use iced_x86::{Code, Register};
use memtrace_common::probe::{Argument, Flags};

use super::instruction::{copy, written};
use crate::code::Instruction;
use crate::code::site::Passage;

/// The kernel single-steps a `ret`.
pub(crate) const RET_FLAGS: Flags = Flags::STEPPED;
/// A stub of the PLT jumps through its slot at once.
pub(crate) const MAX_STUB_INSTRUCTIONS: usize = 1;

/// The general registers, in the order of the kernel's `pt_regs`.
const SAVED_REGISTERS: [Register; 15] = {
    use Register::{R8, R9, R10, R11, R12, R13, R14, R15, RAX, RBP, RBX, RCX, RDI, RDX, RSI};
    [R15, R14, R13, R12, RBP, RBX, R11, R10, R9, R8, RAX, RCX, RDX, RSI, RDI]
};

fn saved(register: Register) -> Option<Argument> {
    SAVED_REGISTERS.iter().position(|&it| it == register).map(|index| Argument(index as u8 * 8))
}

pub(crate) fn argument_register(position: usize) -> Argument {
    use Register::{R8, R9, RCX, RDI, RDX, RSI};
    saved([RDI, RSI, RDX, RCX, R8, R9][position]).unwrap_or(Argument::ABSENT)
}

/// The kernel refuses only instructions that no allocator has.
pub(crate) fn can_be_probed(_: &Instruction) -> bool {
    true
}

/// What `branch_setup_xol_ops` and `push_setup_xol_ops` accept on every kernel, in plain encodings.
pub(crate) fn is_emulated(Instruction { details, .. }: &Instruction) -> bool {
    match details.code() {
        Code::Push_r64 => details.len() == 1 || details.op0_register() >= Register::R8,
        Code::Call_rel32_64 | Code::Jmp_rel32_64 | Code::Jmp_rel8_64 => true,
        _ => details.is_jcc_short_or_near(),
    }
}

/// `None` if no probe after the instruction could find the return address.
pub(crate) fn passage(Instruction { details, .. }: &Instruction) -> Option<Passage> {
    let (written, is_push) = (written(details), details.code() == Code::Push_r64);
    (is_push || !written.contains(&Register::RSP)).then(|| Passage {
        pushed: if is_push { 8 } else { 0 },
        uses_return_address: false,
        written: written.into_iter().filter_map(saved).collect(),
        copy: copy(details).and_then(|(to, from)| saved(to).zip(saved(from))),
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::super::instruction::hex;
    use super::*;
    use crate::code::site::choose;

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
