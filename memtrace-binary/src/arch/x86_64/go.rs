//! The frames of Go's code on x86-64.

use iced_x86::{Code, Register};
use memtrace_common::arch::{Cfa, Rule, Saved};

use crate::code::Instruction;

/// A frame begins with the caller's frame pointer.
fn framed(cfa: Cfa, offset: i32) -> Rule {
    Rule { bp: Saved(-2), bx: Saved::LOST, ..Rule::new(cfa, offset) }
}

/// The rule for a frame that has so many `bytes` below its return address. In a function that
/// `switches_stacks`, only the frame pointer leads back.
pub(crate) fn frame_rule(bytes: i32, switches_stacks: bool) -> Rule {
    if switches_stacks { framed(Cfa::BP, 16) } else { framed(Cfa::SP, bytes.saturating_add(8)) }
}

/// The rule for a call of C code in `asmcgocall`, whose frame on the goroutine's stack has so many `bytes`.
pub(crate) fn goroutine_rule(bytes: u8, depth_at: i32) -> Rule {
    Rule { extra: bytes + 8, ..framed(Cfa::GOROUTINE, depth_at) }
}

/// The offset from the stack pointer at which the instruction stores a register, if it does.
pub(crate) fn stored_at(Instruction { details, .. }: &Instruction) -> Option<i32> {
    let is_store = details.code() == Code::Mov_rm64_r64 && details.memory_base() == Register::RSP;
    is_store.then(|| details.memory_displacement64() as i32)
}

/// A call that a signal handler has made up leaves the same on the stack as a true one.
pub(crate) fn injected(rule: Rule) -> Rule {
    rule
}
