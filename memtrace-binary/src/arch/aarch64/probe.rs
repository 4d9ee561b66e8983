//! What the kernel does with a uprobe on each instruction of arm64, as `arm_probe_decode_insn` decides.
//!
//! A return probe replaces the link register, and no word on the stack. So it must come before the
//! function signs or saves that register. After `paciasp` it would fail the function's `autiasp`, which
//! kills the process, and after a store it would never fire.

use memtrace_common::probe::{Argument, Flags};
use yaxpeax_arm::armv8::a64::Opcode;

use super::effect::{Effect, LR, Register, SP};
use crate::code::Instruction;
use crate::code::site::Passage;

/// The kernel emulates a `ret`.
pub(crate) const RET_FLAGS: Flags = Flags::empty();
/// A stub of the PLT is `adrp`, `ldr`, `add`, perhaps `autia1716`, and `br`.
pub(crate) const MAX_STUB_INSTRUCTIONS: usize = 5;

fn saved(register: Register) -> Argument {
    Argument(register * 8)
}

pub(crate) fn argument_register(position: usize) -> Argument {
    saved(position as Register)
}

/// The kernel refuses loads of literals, exclusive accesses, returns that authenticate, and most
/// instructions of the system. Of those last, only the ones that begin functions are taken here.
pub(crate) fn can_be_probed(instruction: &Instruction) -> bool {
    let (word, effect) = (instruction.details.word, instruction.details.effect);
    let is_literal = word & 0x3b00_0000 == 0x1800_0000;
    let is_exclusive = word & 0x3f80_0000 == 0x0800_0000;
    let is_branch_or_system = word & 0x1c00_0000 == 0x1400_0000;
    let reads_thread_pointer = word & !31 == 0xd53b_d040;
    let is_plain = !(is_literal || is_exclusive || is_branch_or_system);
    is_plain
        || is_emulated(instruction)
        || effect == Effect::Sign
        || instruction.is_padding
        || reads_thread_pointer
}

/// What every kernel simulates.
pub(crate) fn is_emulated(instruction: &Instruction) -> bool {
    use Opcode::{ADR, ADRP, B, BL, BLR, BR, Bcc, CBNZ, CBZ, RET, TBNZ, TBZ};
    let opcode = instruction.details.opcode;
    matches!(opcode, Some(ADR | ADRP | B | BL | BLR | BR | Bcc(_) | CBNZ | CBZ | RET | TBNZ | TBZ))
}

/// `None` if no probe after the instruction could find the return address, or the frame's top.
pub(crate) fn passage(Instruction { details, .. }: &Instruction) -> Option<Passage> {
    let (moved, uses_return_address, copy) = match details.effect {
        Effect::Add { to: SP, from: SP, amount } => (amount, false, None),
        Effect::Add { to, from, amount } => (0, from == LR, (amount == 0).then_some((to, from))),
        Effect::Store(access) => {
            let moved = if access.base == SP { access.step } else { 0 };
            (moved, access.registers.contains(&Some(LR)), None)
        }
        Effect::Sign => (0, true, None),
        Effect::AddRegister { .. } | Effect::Constant { .. } | Effect::Load(_) => (0, false, None),
        // `xpaclri` and its kin use the link register without naming it.
        Effect::SystemCall | Effect::Other => (0, details.opcode == Some(Opcode::XPACLRI), None),
    };
    let is_lost = details.written.contains(LR) || details.written.contains(SP) && moved == 0;
    let pushed = u8::try_from(-moved).ok().filter(|_| !is_lost)?;
    Some(Passage {
        pushed,
        uses_return_address,
        written: details.written.iter().map(saved).collect(),
        copy: copy.map(|(to, from)| (saved(to), saved(from))),
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::super::instruction::hex;
    use crate::code::site::choose;

    /// For the probe with a return probe and for the other: its offset, whether it is stepped, what has
    /// been pushed, and the register of the first argument.
    fn chosen(code: &str) -> [(u64, bool, u8, u8); 2] {
        let choices = choose(&hex(code), 0, [Some(0)], false, &BTreeSet::new()).unwrap();
        choices.map(|it| (it.address, it.is_stepped, it.pushed, it.arguments[0].0 / 8))
    }

    #[test]
    fn a_return_probe_never_follows_the_signing_or_the_saving_of_the_link_register() {
        // paciasp; adrp x1
        assert_eq!(chosen("d503233f 90000001"), [(0, true, 0, 0), (4, false, 0, 0)]);
        // stp x29, x30, [sp, #-48]!; mov x19, x0; adrp x0; adrp x1
        assert_eq!(chosen("a9bd7bfd aa0003f3 90000000"), [(0, true, 0, 0), (8, false, 48, 0)]);
        // str x30, [x18], #8, as for a shadow call stack; adrp x1
        assert_eq!(chosen("f800865e 90000001")[0], (0, true, 0, 0));
        // mov x9, x30; adrp x1
        assert_eq!(chosen("aa1e03e9 90000001")[0], (0, true, 0, 0));
    }

    #[test]
    fn the_first_emulated_instruction_is_chosen_and_an_argument_is_followed_there() {
        // bti c; mov x2, x0; mrs x0, tpidr_el0; cmp x2, #1, lsl 12; b.hi
        assert_eq!(chosen("d503245f aa0003e2 d53bd040 f140045f 54000088")[0], (16, false, 0, 2));
    }

    #[test]
    fn an_instruction_that_the_kernel_refuses_is_passed_over() {
        // ldr x1, +64; ldxr x2, [x1]; add x2, x2, #1
        assert_eq!(chosen("58000201 c85f7c22 91000442"), [(8, true, 0, 0); 2]);
    }
}
