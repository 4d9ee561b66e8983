//! The shape of HotSpot's frames on x86-64, as `frame_x86.hpp` gives it.

use super::step::{Cfa, Registers, Rule, Saved};
use crate::memory::{Memory, Outcome, read};

/// An interpreted frame keeps its caller's stack pointer this many bytes below its frame pointer.
pub(crate) const SENDER_SP: u64 = 8;
/// An interpreted frame keeps its `Method*` this many bytes below its frame pointer.
pub(crate) const METHOD: u64 = 24;

/// An interpreted frame keeps its position this many bytes below its frame pointer. That is in no table
/// of the JVM's. JDK 9 put the method's class above it.
pub const fn bytecode_pointer(major_version: u64) -> u64 {
    if major_version == 8 { 7 * 8 } else { 8 * 8 }
}

/// Where a thread that was interrupted in a stub returns to, if that stub has no frame.
#[inline(always)]
pub(crate) fn bare_return_address(
    registers: &Registers,
    memory: &impl Memory,
) -> Result<u64, Outcome> {
    read(memory, registers.sp)
}

/// The rule for a compiled frame of this size, which saves `rbp` below its return address.
#[inline(always)]
pub(crate) fn compiled_frame(bytes: i32) -> Rule {
    Rule { bp: Saved(-2), ..Rule::new(Cfa::SP, bytes) }
}

/// The rule for a frame that is being built or taken down at `pc`. `None` if the code there does
/// neither.
#[inline(always)]
pub(crate) fn partial_frame(
    pc: u64,
    _frame_bytes: i32,
    memory: &impl Memory,
) -> Result<Option<Rule>, Outcome> {
    // The patterns begin one byte before the instruction.
    Ok(match read(memory, pc.wrapping_sub(1))?.to_le_bytes() {
        // These are the stack bang, `push rbp`, and `ret`.
        [_, 0x89, 0x84, 0x24, _, _, 0xff, 0xff] | [_, 0x55 | 0xc3, ..] => Some(Rule::NO_FRAME),
        // These are the safepoint poll after `pop rbp`, in its three forms, and the poll's branch.
        [0x5d, 0x49, 0x3b, ..] | [0x5d, 0x4d, 0x8b, ..] | [0x5d, 0x85, 0x05, ..] => {
            Some(Rule::NO_FRAME)
        }
        [_, 0x41, 0x85, 0x02, 0xc3, ..] | [_, 0x0f, 0x87, _, _, _, _, 0xc3] => Some(Rule::NO_FRAME),
        // These lie between `push rbp` and `sub rsp`, and at `pop rbp`.
        [0x55, 0x48, 0x81 | 0x83, 0xec, ..] | [_, 0x5d, ..] => Some(compiled_frame(16)),
        _ => None,
    })
}
