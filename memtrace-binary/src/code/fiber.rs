//! Recognizes the code at which the stack of a fiber or a coroutine ends.
//!
//! Nothing calls a fiber's first function in the usual way. Either a trampoline calls it on the empty
//! stack, or the library jumps to it with a made-up return address, as glibc's `makecontext` and
//! Boost.Context do. Neither says so in an unwind table, and past it the stack holds anything.

use super::{Flow, Target};
use crate::arch::fiber::exits_by_tail_calls;
use crate::arch::frame::makes_frame;
use crate::arch::instructions;

/// A short piece of code that calls other functions and never returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DeadEnd {
    /// It calls through a pointer, and has no frame. A function that was itself called would have had
    /// to align the stack or to save its return address first.
    Trampoline,
    /// It has no frame, and calls only fixed addresses, as glibc's `__start_context` does.
    Frameless,
    /// It is an ordinary function, such as one that tells a scheduler that a fiber has finished.
    Ordinary,
}

/// What kind of dead end the code at `address` is, if it is one.
pub(crate) fn dead_end(bytes: &[u8], address: u64) -> Option<DeadEnd> {
    if exits_by_tail_calls(bytes) {
        return Some(DeadEnd::Frameless);
    }
    let range = address..address + bytes.len() as u64;
    let (mut has_frame, mut kind, mut can_fall_out) = (false, None, true);
    for instruction in instructions(bytes, address).filter(|it| !it.is_padding) {
        match instruction.flow {
            Flow::Return => return None,
            Flow::Branch | Flow::Jump if !range.contains(&instruction.direct_target()?) => {
                return None;
            }
            // A call through the global offset table has a fixed target too.
            Flow::Call => {
                kind.get_or_insert(match (has_frame, instruction.target) {
                    (true, _) => DeadEnd::Ordinary,
                    (false, Some(Target::Unknown)) => DeadEnd::Trampoline,
                    (false, _) => DeadEnd::Frameless,
                });
            }
            Flow::Next | Flow::Branch | Flow::Jump | Flow::Stop => {
                has_frame |= makes_frame(&instruction)
            }
        }
        can_fall_out = matches!(instruction.flow, Flow::Next | Flow::Branch);
    }
    kind.filter(|_| !can_fall_out)
}

/// Whether a walk comes to the last of these `bytes` only from a made-up return address, which points
/// at the dead end that follows them. The bytes begin with an instruction.
pub(crate) fn is_last_byte_free(bytes: &[u8], next: DeadEnd) -> bool {
    instructions(bytes, 0).last().is_some_and(|last| match last.flow {
        // A true return address follows a call.
        Flow::Call => false,
        // On x86-64 a thread can be interrupted at a `ret`, which has only the one byte. That is rare, and
        // costs one sample its callers, so it is accepted where the dead end surely belongs to a fiber.
        Flow::Return if next == DeadEnd::Frameless => true,
        _ => last.is_padding || last.end - last.address > 1,
    })
}
