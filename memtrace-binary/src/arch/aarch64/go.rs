//! The frames of Go's code on arm64. A frame has its return address at the stack pointer, and the
//! caller's frame pointer in the word below that.

use memtrace_common::arch::{Cfa, Rule, Saved};

use super::effect::{Access, Effect, SP};
use crate::code::Instruction;

/// The frame's record lies so many words above the base of the rule.
fn framed(cfa: Cfa, offset: i32, record: i8) -> Rule {
    let (fp, lr) = (Saved::above_base(record), Saved::above_base(record + 1));
    Rule { fp, lr, ..Rule::new(cfa, offset) }
}

/// The rule for a frame of so many `bytes`. In a function that `switches_stacks`, only the frame pointer
/// leads back.
pub(crate) fn frame_rule(bytes: i32, switches_stacks: bool) -> Rule {
    match switches_stacks {
        true => framed(Cfa::FP, bytes.saturating_add(8), 0),
        false => framed(Cfa::SP, bytes, -1),
    }
}

/// The rule for a call of C code in `asmcgocall`, whose frame on the goroutine's stack has so many `bytes`.
pub(crate) fn goroutine_rule(bytes: u8, depth_at: i32) -> Rule {
    Rule { extra: bytes, ..framed(Cfa::GOROUTINE, depth_at, -1) }
}

/// The offset from the stack pointer at which the instruction stores a register, if it does. Of a pair,
/// this is the second.
pub(crate) fn stored_at(instruction: &Instruction) -> Option<i32> {
    match instruction.details.effect {
        Effect::Store(access @ Access { base: SP, step: 0, .. }) => {
            Some(access.words().last()?.1 as i32)
        }
        _ => None,
    }
}

/// The rule in a function whose call a signal handler has made up, from the `rule` for its frame alone.
pub(crate) fn injected(rule: Rule) -> Rule {
    if rule.cfa == Cfa::SP { Rule { cfa: Cfa::INJECTED, ..rule } } else { rule }
}
