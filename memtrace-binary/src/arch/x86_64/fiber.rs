//! Recognizes the code at which the stack of a fiber or a coroutine ends.
//!
//! Nothing calls a fiber's first function in the usual way. Either a trampoline calls it on the empty
//! stack, or the library jumps to it with a made-up return address, as glibc's `makecontext` and
//! Boost.Context do. Neither says so in an unwind table, and past it the stack holds anything.

use iced_x86::{FlowControl, Instruction, Mnemonic, Register};

use super::instruction::{decode, target};

/// A short piece of code that calls other functions and never returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DeadEnd {
    /// It calls through a pointer, and has no frame. A function that was itself called would have had
    /// to align the stack first.
    Trampoline,
    /// It has no frame, and calls only fixed addresses, as glibc's `__start_context` does.
    Frameless,
    /// It is an ordinary function, such as one that tells a scheduler that a fiber has finished.
    Ordinary,
}

/// What kind of dead end the code at `address` is, if it is one.
pub(crate) fn dead_end(bytes: &[u8], address: u64) -> Option<DeadEnd> {
    let range = address..address + bytes.len() as u64;
    let (mut has_frame, mut kind, mut can_fall_out) = (false, None, true);
    for instruction in decode(bytes, address).filter(|instruction| !is_padding(instruction)) {
        let flow = instruction.flow_control();
        match flow {
            FlowControl::Return | FlowControl::IndirectBranch => return None,
            FlowControl::ConditionalBranch | FlowControl::UnconditionalBranch
                if !range.contains(&target(&instruction)?) =>
            {
                return None;
            }
            // A system call has no operand.
            FlowControl::Call | FlowControl::IndirectCall if instruction.op_count() > 0 => {
                // A call through the global offset table has a fixed target too.
                let is_fixed = flow == FlowControl::Call || instruction.is_ip_rel_memory_operand();
                kind.get_or_insert(match (has_frame, is_fixed) {
                    (true, _) => DeadEnd::Ordinary,
                    (false, true) => DeadEnd::Frameless,
                    (false, false) => DeadEnd::Trampoline,
                });
            }
            _ => {
                has_frame |= instruction.stack_pointer_increment() != 0
                    || instruction.op0_register() == Register::RSP
                        && instruction.mnemonic() != Mnemonic::Mov
            }
        }
        can_fall_out = matches!(flow, FlowControl::Next | FlowControl::ConditionalBranch)
            && instruction.mnemonic() != Mnemonic::Hlt;
    }
    kind.filter(|_| !can_fall_out)
}

/// Whether a walk comes to the last of these `bytes` only from a made-up return address, which points
/// at the dead end that follows them. The bytes begin with an instruction.
pub(crate) fn is_last_byte_free(bytes: &[u8], next: DeadEnd) -> bool {
    decode(bytes, 0).last().is_some_and(|last| match last.flow_control() {
        // A true return address follows a call.
        FlowControl::Call | FlowControl::IndirectCall => false,
        // A thread can be interrupted at a `ret`, which has only the one byte. That is rare, and costs
        // one sample its callers, so it is accepted where the dead end surely belongs to a fiber.
        FlowControl::Return if next == DeadEnd::Frameless => true,
        _ => is_padding(&last) || last.len() > 1 && !last.is_invalid(),
    })
}

fn is_padding(instruction: &Instruction) -> bool {
    matches!(instruction.mnemonic(), Mnemonic::Nop | Mnemonic::Int3)
}

#[cfg(test)]
mod tests {
    use super::super::instruction::hex;
    use super::*;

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
