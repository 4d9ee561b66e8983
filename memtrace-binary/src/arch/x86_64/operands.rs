//! Finds variables and pieces of code that have no symbols, through the functions that refer to them.

use iced_x86::{Code, FlowControl, Instruction, Register};

use super::instruction::{decode, target};

/// The variables whose values the code at `address` reads or writes, in the order of its instructions.
pub(crate) fn variables(code: &[u8], address: u64) -> impl Iterator<Item = u64> {
    let is_access =
        |it: &Instruction| it.is_ip_rel_memory_operand() && it.code() != Code::Lea_r64_m;
    decode(code, address).filter(is_access).map(|it| it.ip_rel_memory_address())
}

/// Where the conditional jumps of the code at `address` lead.
pub(crate) fn branch_targets(code: &[u8], address: u64) -> impl Iterator<Item = u64> {
    let branches =
        decode(code, address).filter(|it| it.flow_control() == FlowControl::ConditionalBranch);
    branches.filter_map(|it| target(&it))
}

/// A call of C code in Go's `asmcgocall`.
pub(crate) struct CgoCall {
    pub(crate) instruction: std::ops::Range<u64>,
    /// The offset from the stack pointer of the word that leads back to the goroutine's stack.
    pub(crate) saved_at: u64,
}

/// Each such call comes just after the function has stored that word, and no other call follows a store
/// to the stack.
pub(crate) fn cgo_calls(code: &[u8], address: u64) -> Vec<CgoCall> {
    let (mut calls, mut stored) = (Vec::new(), None);
    for instruction in decode(code, address) {
        if instruction.code() == Code::Mov_rm64_r64 && instruction.memory_base() == Register::RSP {
            stored = Some(instruction.memory_displacement64());
        } else if matches!(
            instruction.flow_control(),
            FlowControl::Call | FlowControl::IndirectCall
        ) {
            let instruction = instruction.ip()..instruction.next_ip();
            calls.extend(stored.take().map(|saved_at| CgoCall { instruction, saved_at }));
        }
    }
    calls
}
