//! The shape of HotSpot's frames on arm64, as `frame_aarch64.hpp` gives it.

use super::step::{Cfa, Registers, Rule, Saved};
use crate::memory::{Memory, Outcome, read};

/// An interpreted frame keeps its caller's stack pointer this many bytes below its frame pointer.
pub(crate) const SENDER_SP: u64 = 8;
/// An interpreted frame keeps its `Method*` this many bytes below its frame pointer.
pub(crate) const METHOD: u64 = 24;

/// An interpreted frame keeps its position this many bytes below its frame pointer. That is in no table
/// of the JVM's. JDK 9 put the method's class above it, and a word that keeps the frame aligned.
pub const fn bytecode_pointer(major_version: u64) -> u64 {
    if major_version == 8 { 7 * 8 } else { 9 * 8 }
}

const RET: u32 = 0xd65f_03c0;
/// These are the bits of `add`, `sub`, `ldr` and `stp` that are not their constant.
const BESIDE_IMM12: u32 = 0xff80_03ff;
const BESIDE_IMM7: u32 = 0xffc0_7fff;
const SUB_SP: u32 = 0xd100_03ff;
const ADD_SP: u32 = 0x9100_03ff;
/// `sub x9, sp, #n` and `str xzr, [x9]` touch the stack ahead of a new frame.
const SUB_X9: u32 = 0xd100_03e9;
const BANG: u32 = 0xf900_013f;
/// `stp x29, x30, [sp, #n]` and `ldp x29, x30, [sp, #n]` save and restore the frame's record.
const STORE_RECORD: u32 = 0xa900_7bfd;
const LOAD_RECORD: u32 = 0xa940_7bfd;

/// Where a thread that was interrupted in a stub returns to, if that stub has no frame. Otherwise this
/// is 0, since the link register is then the same as the return address in the frame's record.
#[inline(always)]
pub(crate) fn bare_return_address(
    registers: &Registers,
    memory: &impl Memory,
) -> Result<u64, Outcome> {
    let record = registers.frame_pointer(memory).unwrap_or(registers.sp);
    let is_saved = read(memory, record.wrapping_add(8))? == registers.link();
    Ok(if is_saved { 0 } else { registers.link() })
}

/// The rule for a compiled frame of this size, which has its record at the top.
#[inline(always)]
pub(crate) fn compiled_frame(bytes: i32) -> Rule {
    Rule { lr: Saved::below_cfa(1), fp: Saved::below_cfa(2), ..Rule::new(Cfa::SP, bytes) }
}

/// The rule for a frame of `bytes` that is being built or taken down at `pc`. `None` if the code there
/// does neither. `MacroAssembler::build_frame` and `remove_frame` write that code.
#[inline(always)]
pub(crate) fn partial_frame(
    pc: u64,
    bytes: i32,
    memory: &impl Memory,
) -> Result<Option<Rule>, Outcome> {
    let pair = |at: u64| read(memory, at).map(|words| (words as u32, (words >> 32) as u32));
    let ((previous, this), (next, third)) = (pair(pc.wrapping_sub(4))?, pair(pc.wrapping_add(4))?);
    let is_before = matches!(this & BESIDE_IMM12, SUB_X9 | BANG)
        || this & BESIDE_IMM12 == SUB_SP && next & BESIDE_IMM7 == STORE_RECORD;
    // Between the frame's end and the `ret` there is a safepoint poll, of up to three instructions.
    let is_after = this == RET
        || previous & BESIDE_IMM12 == ADD_SP
            && pair(pc.wrapping_sub(8))?.0 & BESIDE_IMM7 == LOAD_RECORD
        || previous & BESIDE_IMM7 != LOAD_RECORD
            && this & BESIDE_IMM7 != LOAD_RECORD
            && (next == RET || third == RET);
    Ok(if is_before || is_after {
        Some(Rule::NO_FRAME)
    } else if this & BESIDE_IMM7 == STORE_RECORD && previous & BESIDE_IMM12 == SUB_SP {
        Some(Rule::new(Cfa::SP, bytes))
    } else if previous & BESIDE_IMM7 == STORE_RECORD {
        Some(compiled_frame(bytes))
    } else {
        None
    })
}
