//! The processors whose files can be read. A heap dump may come from another machine than the one that
//! reads it, so these facts are chosen by the file, and not when memtrace is built.

use std::fmt;

use memtrace_common::arch::a64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Machine {
    X86_64,
    Arm64,
}

impl Machine {
    /// No call instruction takes more bytes than this, without its prefixes.
    pub const LONGEST_CALL: usize = 7;

    /// The sizes that a kernel's pages may have.
    pub fn page_sizes(self) -> &'static [u64] {
        match self {
            Self::X86_64 => &[4 << 10],
            Self::Arm64 => &[4 << 10, 16 << 10, 64 << 10],
        }
    }

    /// The length of every instruction is a multiple of so many bytes.
    pub(crate) fn instruction_unit(self) -> u8 {
        match self {
            Self::X86_64 => 1,
            Self::Arm64 => 4,
        }
    }

    /// Whether the last instruction of this code can be a call.
    pub fn ends_in_call(self, code: &[u8; Self::LONGEST_CALL]) -> bool {
        match (self, *code) {
            (Self::X86_64, _) => (0..code.len()).any(|start| is_x86_call(&code[start..])),
            (Self::Arm64, [.., a, b, c, d]) => a64::is_call(u32::from_le_bytes([a, b, c, d])),
        }
    }
}

impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::X86_64 => "x86-64",
            Self::Arm64 => "arm64",
        })
    }
}

/// A direct call is `E8`, and an indirect one is `FF /2`.
fn is_x86_call(instruction: &[u8]) -> bool {
    match *instruction {
        [0xe8, _, _, _, _] => true,
        [0xff, modrm, ref operand @ ..] if modrm >> 3 & 7 == 2 => {
            let (mode, base) = (modrm >> 6, modrm & 7);
            let has_index = mode != 3 && base == 4;
            let base = if has_index { operand.first().map_or(0, |sib| sib & 7) } else { base };
            let displacement = match (mode, base) {
                (0, 5) | (2, _) => 4,
                (1, _) => 1,
                _ => 0,
            };
            operand.len() == usize::from(has_index) + displacement
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::Machine::{self, Arm64, X86_64};

    #[test]
    fn every_form_of_call_is_known_and_nothing_else() {
        for (machine, instruction, is_call) in [
            (X86_64, &b"\xe8\x10\x00\x00\x00"[..], true), // call +0x10
            (X86_64, b"\xff\xd0", true),                  // call rax
            (X86_64, b"\x41\xff\xd4", true),              // call r12
            (X86_64, b"\xff\x50\x18", true),              // call [rax+0x18]
            (X86_64, b"\xff\x14\x24", true),              // call [rsp]
            (X86_64, b"\xff\x54\x24\x08", true),          // call [rsp+8]
            (X86_64, b"\xff\x15\x10\x20\x00\x00", true),  // call [rip+0x2010]
            (X86_64, b"\xff\x14\xc5\x10\x20\x00\x00", true), // call [rax*8+0x2010]
            (X86_64, b"\xff\xe0", false),                 // jmp rax
            (X86_64, b"\xe9\x10\x00\x00\x00", false),     // jmp +0x10
            (X86_64, b"\xe8\x10\x00\x00\x00\x90", false), // call +0x10, and then nop
            (Arm64, b"\x04\x00\x00\x94", true),           // bl +0x10
            (Arm64, b"\x20\x00\x3f\xd6", true),           // blr x1
            (Arm64, b"\x22\x08\x3f\xd7", true),           // blraa x1, x2
            (Arm64, b"\x04\x00\x00\x14", false),          // b +0x10
            (Arm64, b"\x20\x00\x1f\xd6", false),          // br x1
        ] {
            let mut code = [0x90; Machine::LONGEST_CALL];
            code[Machine::LONGEST_CALL - instruction.len()..].copy_from_slice(instruction);
            assert_eq!(machine.ends_in_call(&code), is_call, "{instruction:x?}");
        }
    }
}
