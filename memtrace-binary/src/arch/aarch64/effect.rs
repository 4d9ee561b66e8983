//! What one instruction of arm64 does to the general registers.

use yaxpeax_arm::armv8::a64::{Instruction, Opcode, Operand, ShiftStyle, SizeCode};

/// Registers go by their numbers, and the stack pointer has the one after the last.
pub(super) type Register = u8;
pub(super) const FP: Register = 29;
pub(super) const LR: Register = 30;
pub(super) const SP: Register = 31;

#[derive(Clone, Copy, Debug)]
pub(super) struct RegisterSet(u32);

impl RegisterSet {
    pub(super) fn of(registers: impl IntoIterator<Item = Register>) -> Self {
        Self(registers.into_iter().fold(0, |bits, register| bits | 1 << register))
    }

    pub(super) fn contains(self, register: Register) -> bool {
        self.0 >> register & 1 == 1
    }

    pub(super) fn iter(self) -> impl Iterator<Item = Register> {
        let rests = std::iter::successors(Some(self.0), |bits| Some(bits & bits.wrapping_sub(1)));
        rests.take_while(|&bits| bits != 0).map(|bits| bits.trailing_zeros() as Register)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Effect {
    /// `to = from + amount`, which is a `mov` if that is 0.
    Add {
        to: Register,
        from: Register,
        amount: i64,
    },
    /// `to = from + sign * by`.
    AddRegister {
        to: Register,
        from: Register,
        by: Register,
        sign: i64,
    },
    Constant {
        to: Register,
        value: u64,
    },
    Load(Access),
    Store(Access),
    /// `paciasp` or `pacibsp`, which sign the link register.
    Sign,
    SystemCall,
    Other,
}

/// A load or a store at a constant distance from a register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Access {
    /// The register of each word that is moved, if that is a whole general one.
    pub(super) registers: [Option<Register>; 2],
    pub(super) base: Register,
    /// The distance from the base as it was before the instruction.
    pub(super) offset: i64,
    /// What the instruction adds to the base.
    pub(super) step: i64,
}

impl Access {
    /// Each register that is moved, with the distance of its word from the base.
    pub(super) fn words(self) -> impl Iterator<Item = (Register, i64)> {
        let offsets = [self.offset, self.offset + 8];
        self.registers.into_iter().zip(offsets).filter_map(|(it, offset)| Some((it?, offset)))
    }
}

/// A general register of either width. The zero register is none.
fn register(operand: Operand) -> Option<Register> {
    match operand {
        Operand::Register(_, number @ 0..31) | Operand::RegisterOrSP(_, number) => {
            Some(number as u8)
        }
        _ => None,
    }
}

fn whole_register(operand: Operand) -> Option<Register> {
    match operand {
        Operand::Register(SizeCode::X, _) | Operand::RegisterOrSP(SizeCode::X, _) => {
            register(operand)
        }
        Operand::RegShift(ShiftStyle::LSL | ShiftStyle::UXTX, 0, SizeCode::X, number @ 0..31) => {
            Some(number as u8)
        }
        _ => None,
    }
}

fn constant(operand: Operand) -> Option<i64> {
    match operand {
        Operand::Immediate(value) => Some(value.into()),
        Operand::ImmShift(value, shift) => Some(i64::from(value) << shift),
        _ => None,
    }
}

fn access(operands: [Operand; 4]) -> Option<Access> {
    let (base, offset, step) = operands.into_iter().find_map(|operand| match operand {
        Operand::RegPreIndex(base, offset, writes) => {
            Some((base, offset, i32::from(writes) * offset))
        }
        Operand::RegPostIndex(base, step) => Some((base, 0, step)),
        _ => None,
    })?;
    let registers = [operands[0], operands[1]].map(whole_register);
    Some(Access { registers, base: base as u8, offset: offset.into(), step: step.into() })
}

fn is_store(opcode: Opcode) -> bool {
    use Opcode::{STLR, STLRB, STLRH, STNP, STP, STR, STRB, STRH, STUR, STURB, STURH};
    matches!(opcode, STLR | STLRB | STLRH | STNP | STP | STR | STRB | STRH | STUR | STURB | STURH)
}

/// `None` if it is none of the effects that are told apart.
pub(super) fn effect(
    &Instruction { opcode, operands }: &Instruction,
    address: u64,
) -> Option<Effect> {
    let [first, second, third, _] = operands;
    Some(match (opcode, second) {
        (Opcode::ADD | Opcode::SUB, _) => {
            let (to, from) = (whole_register(first)?, whole_register(second)?);
            let sign = if opcode == Opcode::ADD { 1 } else { -1 };
            match constant(third) {
                Some(amount) => Effect::Add { to, from, amount: sign * amount },
                None => Effect::AddRegister { to, from, by: whole_register(third)?, sign },
            }
        }
        (Opcode::ORR, Operand::Register(_, 31)) => {
            Effect::Add { to: whole_register(first)?, from: whole_register(third)?, amount: 0 }
        }
        (Opcode::MOVZ, _) => {
            Effect::Constant { to: register(first)?, value: constant(second)? as u64 }
        }
        (Opcode::ADR | Opcode::ADRP, Operand::PCOffset(distance)) => {
            let origin = if opcode == Opcode::ADRP { address & !0xfff } else { address };
            Effect::Constant { to: register(first)?, value: origin.wrapping_add_signed(distance) }
        }
        (Opcode::PACIASP | Opcode::PACIBSP, _) => Effect::Sign,
        (Opcode::SVC, _) => Effect::SystemCall,
        _ if is_store(opcode) => Effect::Store(access(operands)?),
        _ => Effect::Load(access(operands)?),
    })
}

/// The registers that an instruction may change, apart from the link register in a call.
pub(super) fn written(&Instruction { opcode, operands }: &Instruction) -> RegisterSet {
    use Opcode::{BLR, BR, CBNZ, CBZ, CCMN, CCMP, RET, TBNZ, TBZ};
    let access = access(operands);
    // An instruction that reads memory may load its second operand too, as `ldp` and `swp` do.
    let outputs = match opcode {
        BLR | BR | CBNZ | CBZ | CCMN | CCMP | RET | TBNZ | TBZ => 0,
        _ if is_store(opcode) => 0,
        _ => 1 + usize::from(access.is_some()),
    };
    let stepped = access.filter(|it| it.step != 0).map(|it| it.base);
    RegisterSet::of(operands.into_iter().take(outputs).filter_map(register).chain(stepped))
}
