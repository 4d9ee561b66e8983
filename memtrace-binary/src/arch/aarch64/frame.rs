//! What each instruction of arm64 does to its function's frame.

use memtrace_common::arch::{Cfa, Rule, Saved};

use super::effect::{Access, Effect, FP, LR, SP};
use crate::code::Instruction;

pub(crate) const FUNCTION_ALIGNMENT: u64 = 4;
/// A shorter gap between functions is padding. The return from a signal handler takes this much of the
/// vDSO, which gives it no table.
pub(crate) const MIN_GAP_BYTES: u64 = 8;
const SYS_RT_SIGRETURN: u64 = 139;

/// Whether the code begins with the call that returns from a signal handler.
pub(crate) fn is_sigreturn(code: &[Instruction]) -> bool {
    let [first, second, ..] = code else { return false };
    first.details.effect == Effect::Constant { to: 8, value: SYS_RT_SIGRETURN }
        && second.details.effect == Effect::SystemCall
}

/// Whether the instruction moves the stack pointer, other than to another stack.
pub(crate) fn makes_frame(instruction: &Instruction) -> bool {
    match instruction.details.effect {
        Effect::Add { to: SP, from, .. } => from == SP,
        _ => instruction.details.written.contains(SP),
    }
}

#[derive(Clone, Copy)]
pub(crate) struct State {
    /// How far the frame address is above `sp`, if that is known.
    depth: Option<i32>,
    /// And above `x29`.
    frame: Option<i32>,
    /// Where `x29` and `x30` have been saved, in bytes from the frame address.
    saved: [Option<i32>; 2],
    is_outermost: bool,
}

impl State {
    pub(crate) const AT_ENTRY: Self =
        Self { depth: Some(0), frame: None, saved: [None; 2], is_outermost: false };

    pub(crate) fn outermost_if(self, is_outermost: bool) -> Self {
        Self { is_outermost, ..self }
    }

    pub(crate) fn has_frame(self) -> bool {
        self.depth != Self::AT_ENTRY.depth
    }

    pub(crate) fn rule(self) -> Rule {
        let (cfa, bytes) = match (self.depth, self.frame) {
            _ if self.is_outermost => return Rule::new(Cfa::OUTERMOST, 0),
            (Some(bytes @ 0..), _) => (Cfa::SP, bytes),
            (_, Some(bytes)) => (Cfa::FP, bytes),
            _ => return Rule::UNKNOWN,
        };
        let saved = |offset: i32| Saved::at(offset.into(), bytes.into());
        let [fp, lr] = self.saved.map(|offset| offset.map_or(Saved::UNCHANGED, saved));
        Rule { fp, lr, ..Rule::new(cfa, bytes) }
    }

    /// How far the frame address is above the value of a register plus `amount`.
    fn above(self, register: u8, amount: i64) -> Option<i32> {
        let distance =
            [(SP, self.depth), (FP, self.frame)].into_iter().find(|it| it.0 == register)?.1;
        distance?.checked_sub(amount.try_into().ok()?)
    }

    pub(crate) fn after(self, Instruction { details, .. }: &Instruction) -> Self {
        let mut next = self;
        let result = |register: u8| match details.effect {
            Effect::Add { to, from, amount } if to == register => self.above(from, amount),
            Effect::Load(Access { base, step, .. }) | Effect::Store(Access { base, step, .. })
                if base == register && step != 0 =>
            {
                self.above(base, step)
            }
            _ => None,
        };
        for (register, distance) in [(SP, &mut next.depth), (FP, &mut next.frame)] {
            if details.written.contains(register) {
                *distance = result(register);
            }
        }
        if let Effect::Load(access) | Effect::Store(access) = details.effect {
            for (register, offset) in access.words().filter(|word| matches!(word.0, FP | LR)) {
                let place = self.above(access.base, offset).and_then(i32::checked_neg);
                let saved = &mut next.saved[usize::from(register - FP)];
                *saved = match details.effect {
                    Effect::Store(_) => saved.or(place),
                    _ => saved.filter(|&offset| Some(offset) != place),
                };
            }
        }
        // Only the entry of a program clears a link register that it has not saved, and only a new thread
        // takes from a stack on which it has put nothing.
        let is_cleared = details.effect == Effect::Constant { to: LR, value: 0 };
        let is_popped = matches!(details.effect, Effect::Load(Access { base: SP, step: 1.., .. }));
        next.is_outermost |=
            self.saved[1].is_none() && (is_cleared || is_popped && !self.has_frame());
        next
    }
}

#[cfg(test)]
mod tests {
    use super::super::instruction::hex;
    use super::*;
    use crate::code::derive::rules_at;
    use crate::code::fiber::{DeadEnd, dead_end};

    fn framed(cfa: Cfa, bytes: i32, record: i64) -> Rule {
        let saved = |offset| Saved::at(offset, bytes.into());
        Rule { fp: saved(-record), lr: saved(8 - record), ..Rule::new(cfa, bytes) }
    }

    #[test]
    fn a_branch_past_an_early_return_keeps_the_frame() {
        // stp x29, x30, [sp, #-32]!; cbz x0, +12; ldp x29, x30, [sp], #32; ret; blr x1; brk
        let code = hex("a9be7bfd b4000060 a8c27bfd d65f03c0 d63f0020 d4200000");
        let inside = framed(Cfa::SP, 32, 32);
        let found = rules_at(&code, [0x100, 0x104, 0x10c, 0x110]);
        assert_eq!(found, [Rule::NO_FRAME, inside, Rule::NO_FRAME, inside]);
    }

    #[test]
    fn a_large_frame_goes_by_its_size_and_alloca_by_the_frame_pointer() {
        // mov x12, #0x2000; sub sp, sp, x12; stp x29, x30, [sp]; mov x29, sp; sub sp, sp, x0; blr x1
        let code = hex("d284000c cb2c63ff a9007bfd 910003fd cb2063ff d63f0020");
        let expected = [Cfa::SP, Cfa::FP].map(|cfa| framed(cfa, 0x2000, 0x2000));
        assert_eq!(rules_at(&code, [0x110, 0x114]), expected);
    }

    #[test]
    fn the_stubs_of_the_plt_lack_the_frame_of_its_first_entry() {
        // stp x16, x30, [sp, #-16]!; and twice adrp x16; ldr x17, [x16, #24]; br x17
        let code = hex("a9bf7bf0 b0000010 f9400e11 d61f0220 b0000010 f9400e11 d61f0220");
        assert_eq!(rules_at(&code, [0x114]), [Rule::NO_FRAME]);
    }

    #[test]
    fn a_new_thread_and_a_signal_return_are_recognized() {
        // ldp x1, x0, [sp], #16; blr x1; brk; nop; mov x8, #139; svc 0
        let code = hex("a8c103e1 d63f0020 d4200000 d503201f d2801168 d4000001");
        assert_eq!(rules_at(&code, [0x107, 0x10f]).map(|it| it.cfa), [Cfa::OUTERMOST, Cfa::SIGNAL]);
    }

    #[test]
    fn only_code_that_calls_and_never_returns_is_a_dead_end() {
        for (code, kind) in [
            ("d63f0000 d4200000", Some(DeadEnd::Trampoline)), // blr x0; brk
            ("d2800000 94000400", Some(DeadEnd::Frameless)),  // mov x0, #0; bl
            ("a9bf7bfd 94000400", Some(DeadEnd::Ordinary)),   // stp x29, x30, [sp, #-16]!; bl
            ("a9bf7bfd d63f0000 a8c17bfd d65f03c0", None),    // stp; blr x0; ldp; ret
        ] {
            assert_eq!(dead_end(&hex(code), 0x100), kind, "{code}");
        }
    }
}
