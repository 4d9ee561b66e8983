//! The questions that every decoder asks of an instruction.

use iced_x86::{
    Decoder, DecoderOptions, Instruction, InstructionInfoFactory, OpAccess, OpKind, Register,
};

/// Decodes `bytes`, which lie at `address`. What is no instruction comes out as an invalid one.
pub(super) fn decode(bytes: &[u8], address: u64) -> impl Iterator<Item = Instruction> {
    Decoder::with_ip(64, bytes, address, DecoderOptions::NONE).into_iter()
}

/// Where a direct jump or call leads.
pub(super) fn target(instruction: &Instruction) -> Option<u64> {
    (instruction.op0_kind() == OpKind::NearBranch64).then(|| instruction.near_branch64())
}

/// The full registers that an instruction may change.
pub(super) fn written(
    factory: &mut InstructionInfoFactory,
    instruction: &Instruction,
) -> Vec<Register> {
    let used = factory.info(instruction).used_registers().iter();
    let writes = used.filter(|used| !matches!(used.access(), OpAccess::Read | OpAccess::CondRead));
    writes.map(|used| used.register().full_register()).collect()
}

/// The destination and the source of a `mov` between two whole registers.
pub(super) fn copy(instruction: &Instruction) -> Option<(Register, Register)> {
    let (to, from) = (instruction.op0_register(), instruction.op1_register());
    (instruction.mnemonic() == iced_x86::Mnemonic::Mov && to.is_gpr64() && from.is_gpr64())
        .then_some((to, from))
}

#[cfg(test)]
pub(super) fn hex(text: &str) -> Vec<u8> {
    let digits = text.replace(' ', "");
    (0..digits.len())
        .step_by(2)
        .map(|at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap())
        .collect()
}
