//! Decodes x86-64 code, and answers the questions that every decoder asks of an instruction.

pub(crate) use iced_x86::Instruction as Details;
use iced_x86::{
    Decoder, DecoderOptions, FlowControl, InstructionInfoFactory, Mnemonic, OpAccess, OpKind,
    Register,
};

use crate::code::{Flow, Instruction, Target};

/// Decodes `bytes`, which lie at `address`. What is no instruction comes out as one that stops.
pub(crate) fn instructions(bytes: &[u8], address: u64) -> impl Iterator<Item = Instruction> {
    Decoder::with_ip(64, bytes, address, DecoderOptions::NONE).into_iter().map(describe)
}

fn describe(details: Details) -> Instruction {
    let flow = match (details.flow_control(), details.mnemonic()) {
        (_, Mnemonic::Hlt) | (FlowControl::Interrupt | FlowControl::Exception, _) => Flow::Stop,
        (FlowControl::Next | FlowControl::XbeginXabortXend, _) | (_, Mnemonic::Syscall) => {
            Flow::Next
        }
        (FlowControl::Call | FlowControl::IndirectCall, _) => Flow::Call,
        (FlowControl::UnconditionalBranch | FlowControl::IndirectBranch, _) => Flow::Jump,
        (FlowControl::ConditionalBranch, _) => Flow::Branch,
        (FlowControl::Return, _) => Flow::Return,
    };
    let operand = details.is_ip_rel_memory_operand().then(|| details.ip_rel_memory_address());
    let target = match details.op0_kind() {
        OpKind::NearBranch64 => Target::Address(details.near_branch64()),
        _ => operand.map_or(Target::Unknown, Target::Slot),
    };
    Instruction {
        address: details.ip(),
        end: details.next_ip(),
        flow,
        target: matches!(flow, Flow::Call | Flow::Jump | Flow::Branch).then_some(target),
        taken_address: operand.filter(|_| details.mnemonic() == Mnemonic::Lea),
        is_padding: matches!(details.mnemonic(), Mnemonic::Nop | Mnemonic::Int3),
        is_landing_pad: details.mnemonic() == Mnemonic::Endbr64,
        details,
    }
}

/// The full registers that an instruction may change.
pub(super) fn written(instruction: &Details) -> Vec<Register> {
    let mut factory = InstructionInfoFactory::new();
    let used = factory.info(instruction).used_registers().iter();
    let writes = used.filter(|used| !matches!(used.access(), OpAccess::Read | OpAccess::CondRead));
    writes.map(|used| used.register().full_register()).collect()
}

/// The destination and the source of a `mov` between two whole registers.
pub(super) fn copy(instruction: &Details) -> Option<(Register, Register)> {
    let (to, from) = (instruction.op0_register(), instruction.op1_register());
    (instruction.mnemonic() == Mnemonic::Mov && to.is_gpr64() && from.is_gpr64())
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
