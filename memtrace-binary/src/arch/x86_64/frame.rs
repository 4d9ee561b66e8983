//! What each instruction of x86-64 does to its function's frame.

use iced_x86::{Mnemonic, OpKind, Register};
use memtrace_common::arch::{Cfa, Rule, Saved};

use super::instruction::{copy, written};
use crate::code::{Flow, Instruction};

pub(crate) const FUNCTION_ALIGNMENT: u64 = 16;
/// A shorter gap between functions is padding.
pub(crate) const MIN_GAP_BYTES: u64 = 16;
const SYS_RT_SIGRETURN: u64 = 15;

/// Whether the code begins with the call that returns from a signal handler.
pub(crate) fn is_sigreturn(code: &[Instruction]) -> bool {
    let [Instruction { details: first, .. }, second, ..] = code else { return false };
    first.mnemonic() == Mnemonic::Mov
        && first.op0_register().full_register() == Register::RAX
        && first.try_immediate(1).is_ok_and(|number| number == SYS_RT_SIGRETURN)
        && second.details.mnemonic() == Mnemonic::Syscall
}

/// Whether the instruction moves the stack pointer, other than to another stack.
pub(crate) fn makes_frame(Instruction { details, .. }: &Instruction) -> bool {
    details.stack_pointer_increment() != 0
        || details.op0_register() == Register::RSP && details.mnemonic() != Mnemonic::Mov
}

#[derive(Clone, Copy)]
pub(crate) struct State {
    /// How far the frame address is above `rsp`, if that is known.
    depth: Option<i32>,
    /// And above `rbp`.
    frame: Option<i32>,
    bp: Saved,
    bx: Saved,
    is_outermost: bool,
}

impl State {
    pub(crate) const AT_ENTRY: Self = Self {
        depth: Some(8),
        frame: None,
        bp: Saved::UNCHANGED,
        bx: Saved::UNCHANGED,
        is_outermost: false,
    };

    pub(crate) fn outermost_if(self, is_outermost: bool) -> Self {
        Self { is_outermost, ..self }
    }

    pub(crate) fn has_frame(self) -> bool {
        self.depth != Self::AT_ENTRY.depth
    }

    pub(crate) fn rule(self) -> Rule {
        let (cfa, offset) = match (self.depth, self.frame) {
            _ if self.is_outermost => return Rule::new(Cfa::OUTERMOST, 0),
            (_, Some(offset)) => (Cfa::BP, offset),
            (Some(offset @ 8..), _) => (Cfa::SP, offset),
            _ => return Rule::UNKNOWN,
        };
        Rule { bp: self.bp, bx: self.bx, ..Rule::new(cfa, offset) }
    }

    pub(crate) fn after(
        mut self,
        Instruction { flow, details: instruction, .. }: &Instruction,
    ) -> Self {
        if *flow == Flow::Call {
            return self;
        }
        let written = written(instruction);
        let (mnemonic, first) = (instruction.mnemonic(), instruction.op0_register());
        let deeper = |base: Option<i32>, bytes: i64| base?.checked_add(bytes.try_into().ok()?);
        let immediate = instruction.try_immediate(1).ok().map(|value| value as i64);
        if written.contains(&Register::RSP) {
            self.depth = match mnemonic {
                Mnemonic::Leave => deeper(self.frame, -8),
                _ if first != Register::RSP => {
                    deeper(self.depth, -i64::from(instruction.stack_pointer_increment()))
                }
                Mnemonic::Sub => immediate.and_then(|bytes| deeper(self.depth, bytes)),
                Mnemonic::Add => immediate.and_then(|bytes| deeper(self.depth, -bytes)),
                Mnemonic::Mov if copy(instruction) == Some((Register::RSP, Register::RBP)) => {
                    self.frame
                }
                Mnemonic::Lea if instruction.memory_base() == Register::RBP => {
                    deeper(self.frame, -(instruction.memory_displacement64() as i64))
                }
                _ => None,
            };
        }
        if written.contains(&Register::RBP) {
            self.frame =
                self.depth.filter(|_| copy(instruction) == Some((Register::RBP, Register::RSP)));
            // Only the entry of a program or a thread clears a frame pointer that it has not saved.
            self.is_outermost |= mnemonic == Mnemonic::Xor && self.bp == Saved::UNCHANGED;
        }
        for (register, saved) in [(Register::RBP, &mut self.bp), (Register::RBX, &mut self.bx)] {
            let is_pushed = mnemonic == Mnemonic::Push
                && instruction.op0_kind() == OpKind::Register
                && first == register;
            if is_pushed && *saved == Saved::UNCHANGED {
                *saved = self.depth.map_or(Saved::LOST, |depth| Saved::at(-i64::from(depth)));
            } else if self.depth == Self::AT_ENTRY.depth {
                *saved = Saved::UNCHANGED;
            }
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use super::super::instruction::hex;
    use super::*;
    use crate::code::derive::rules_at;
    use crate::code::fiber::{DeadEnd, dead_end, is_last_byte_free};

    fn rules<const N: usize>(code: &str, addresses: [u64; N]) -> [(Cfa, i32); N] {
        rules_at(&hex(code), addresses).map(|rule| (rule.cfa, rule.offset))
    }

    #[test]
    fn a_branch_past_an_early_return_keeps_the_frame() {
        // push rbx; sub rsp, 16; je +6; add rsp, 16; pop rbx; ret; call rax; ud2
        let found =
            rules("53 4883ec10 7406 4883c410 5b c3 ffd0 0f0b", [0x100, 0x105, 0x10c, 0x10e]);
        assert_eq!(found, [(Cfa::SP, 8), (Cfa::SP, 32), (Cfa::SP, 8), (Cfa::SP, 32)]);
    }

    #[test]
    fn alloca_goes_by_the_frame_pointer() {
        // push rbp; mov rbp, rsp; sub rsp, rax; call rax; leave; ret
        assert_eq!(
            rules("55 4889e5 4829c4 ffd0 c9 c3", [0x108, 0x10a]),
            [(Cfa::BP, 16), (Cfa::SP, 8)]
        );
    }

    #[test]
    fn the_cases_of_a_jump_table_share_its_frame() {
        // push rbx; jmp rax; call rcx; pop rbx; ret
        assert_eq!(rules("53 ffe0 ffd1 5b c3", [0x104]), [(Cfa::SP, 16)]);
    }

    #[test]
    fn a_new_thread_and_a_signal_return_are_recognized() {
        // xor ebp, ebp; pop rdi; call r9; hlt; ud2; nop; mov eax, 15; syscall
        let found = rules("31ed 5f 41ffd1 f4 0f0b 90 b80f000000 0f05", [0x105, 0x109]);
        assert_eq!(found.map(|rule| rule.0), [Cfa::OUTERMOST, Cfa::SIGNAL]);
    }

    #[test]
    fn only_code_that_calls_and_never_returns_is_a_dead_end() {
        for (code, kind) in [
            // mov rdi, r12; call r13; ud2
            ("4c89e7 41ffd5 0f0b", Some(DeadEnd::Trampoline)),
            // mov rsp, rbx; je +5; call; call; hlt; nop
            ("4889dc 7405 e800100000 e800100000 f4 90", Some(DeadEnd::Frameless)),
            // call [rip + 0x1000]
            ("ff1500100000", Some(DeadEnd::Frameless)),
            // sub rsp, 8; call rax; call
            ("4883ec08 ffd0 e800100000", Some(DeadEnd::Ordinary)),
            // push rbx; call rax; pop rbx; ret
            ("53 ffd0 5b c3", None),
            // call rax; jmp to another function
            ("ffd0 e900100000", None),
            // call rax; mov rdi, rax; and on into the code that follows
            ("ffd0 4889c7", None),
            // mov eax, 15; syscall
            ("b80f000000 0f05", None),
        ] {
            assert_eq!(dead_end(&hex(code), 0x100), kind, "{code}");
        }
    }

    #[test]
    fn a_byte_that_true_stacks_pass_through_is_not_free() {
        for (code, is_free) in
            [("c3 0f1f00", true), ("55 ffe3", true), ("e800100000", false), ("5b c3", false)]
        {
            assert_eq!(is_last_byte_free(&hex(code), DeadEnd::Ordinary), is_free, "{code}");
        }
    }
}
