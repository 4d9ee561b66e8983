//! Decodes arm64 code. An address takes two instructions to make, so the decoder keeps track of the
//! registers whose values are constant.

use memtrace_common::arch::a64::is_landing_pad;
use yaxpeax_arch::{Decoder, U8Reader};
use yaxpeax_arm::armv8::a64::{self, InstDecoder, Opcode, Operand};

use super::effect::{Effect, Register, RegisterSet, effect, written};
use crate::code::{Flow, Instruction, Target};

const NOP: u32 = 0xd503_201f;
/// A call may change the registers below this one.
const FIRST_CALLEE_SAVED: usize = 19;
/// The jump through a table comes within so many instructions of the `adr` for its base.
const JUMP_TABLE_INSTRUCTIONS: usize = 4;

#[derive(Clone, Debug)]
pub(crate) struct Details {
    pub(super) word: u32,
    /// This is `None` for an instruction of an extension that the decoder lacks, such as SVE.
    pub(super) opcode: Option<Opcode>,
    pub(super) effect: Effect,
    pub(super) written: RegisterSet,
    /// The address that a load or a store uses, if that is constant.
    pub(super) variable: Option<u64>,
}

/// Decodes `bytes`, which lie at `address`.
pub(crate) fn instructions(bytes: &[u8], address: u64) -> impl Iterator<Item = Instruction> {
    let (words, mut sweep) = (bytes.as_chunks().0, Sweep { values: [Target::Unknown; 32] });
    (0..words.len()).map(move |index| sweep.next(&words[index..], address + 4 * index as u64))
}

/// What each register holds, as the target that a jump through it would have.
struct Sweep {
    values: [Target; 32],
}

impl Sweep {
    fn constant(&self, register: Register) -> Option<u64> {
        match self.values[usize::from(register)] {
            Target::Address(value) => Some(value),
            Target::Slot(_) | Target::Unknown => None,
        }
    }

    /// Decodes the first of the `words`.
    fn next(&mut self, words: &[[u8; 4]], address: u64) -> Instruction {
        let word = u32::from_le_bytes(words[0]);
        let decoded = InstDecoder::default().decode(&mut U8Reader::new(&words[0])).ok();
        let (flow, target) = decoded.map_or((Flow::Next, None), |it| self.flow(&it, address));
        let effect =
            self.resolve(decoded.and_then(|it| effect(&it, address)).unwrap_or(Effect::Other));
        let (value, variable) = match effect {
            Effect::Constant { to, value } => (Some((to, Target::Address(value))), None),
            Effect::Add { to, from, amount } => {
                let sum = self.constant(from).map(|it| it.wrapping_add_signed(amount));
                (sum.map(|sum| (to, Target::Address(sum))), None)
            }
            Effect::Load(access) | Effect::Store(access) => {
                let variable =
                    self.constant(access.base).map(|it| it.wrapping_add_signed(access.offset));
                let loaded = access.registers[0].filter(|_| matches!(effect, Effect::Load(_)));
                (loaded.zip(variable.map(Target::Slot)), variable)
            }
            Effect::AddRegister { .. } | Effect::Sign | Effect::SystemCall | Effect::Other => {
                (None, None)
            }
        };
        // Nearly every instruction has its destination in its lowest bits.
        let written = decoded.map_or(RegisterSet::of([word as u8 & 31]), |it| written(&it));
        written.iter().for_each(|register| self.values[usize::from(register)] = Target::Unknown);
        match (flow, value) {
            (Flow::Call, _) => self.values[..FIRST_CALLEE_SAVED].fill(Target::Unknown),
            (Flow::Jump | Flow::Return | Flow::Stop, _) => self.values.fill(Target::Unknown),
            (_, Some((register, value))) => self.values[usize::from(register)] = value,
            (Flow::Next | Flow::Branch, None) => {}
        }
        let opcode = decoded.map(|it| it.opcode);
        let is_taken =
            opcode == Some(Opcode::ADD) || opcode == Some(Opcode::ADR) && !is_jump_table(words);
        Instruction {
            address,
            end: address + 4,
            flow,
            target,
            taken_address: value.filter(|_| is_taken).and_then(|(to, _)| self.constant(to)),
            is_padding: matches!(word, NOP | 0),
            is_landing_pad: is_landing_pad(word),
            details: Details { word, opcode, effect, written, variable },
        }
    }

    /// A large frame is made by subtracting a register that holds its size.
    fn resolve(&self, effect: Effect) -> Effect {
        let Effect::AddRegister { to, from, by, sign } = effect else { return effect };
        let add = |amount: u64| Effect::Add { to, from, amount: sign.wrapping_mul(amount as i64) };
        self.constant(by).map_or(effect, add)
    }

    fn flow(&self, instruction: &a64::Instruction, address: u64) -> (Flow, Option<Target>) {
        use Opcode::*;
        let flow = match instruction.opcode {
            BL | BLR | BLRAA | BLRAAZ | BLRAB | BLRABZ => Flow::Call,
            B | BR | BRAA | BRAAZ | BRAB | BRABZ => Flow::Jump,
            Bcc(_) | BCcc(_) | CBZ | CBNZ | TBZ | TBNZ => Flow::Branch,
            RET | RETAA | RETAB | RETAASPPC | RETABSPPC | RETAASPPCR | RETABSPPCR => {
                return (Flow::Return, None);
            }
            BRK | HLT | UDF => return (Flow::Stop, None),
            _ => return (Flow::Next, None),
        };
        let direct = instruction.operands.iter().find_map(|operand| match *operand {
            Operand::PCOffset(distance) => {
                Some(Target::Address(address.wrapping_add_signed(distance)))
            }
            _ => None,
        });
        let indirect = match instruction.operands[0] {
            Operand::Register(_, register) => self.values[usize::from(register)],
            _ => Target::Unknown,
        };
        (flow, Some(direct.unwrap_or(indirect)))
    }
}

/// Whether the `adr` with which these words begin makes the base of a jump table, and no function's address.
fn is_jump_table(words: &[[u8; 4]]) -> bool {
    let is_br = |word: &[u8; 4]| u32::from_le_bytes(*word) & !0x3e0 == 0xd61f_0000;
    words.iter().skip(1).take(JUMP_TABLE_INSTRUCTIONS).any(is_br)
}

/// The code whose words `objdump` would show like this.
#[cfg(test)]
pub(super) fn hex(words: &str) -> Vec<u8> {
    words.split(' ').flat_map(|word| u32::from_str_radix(word, 16).unwrap().to_le_bytes()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stub_of_the_plt_jumps_through_its_slot() {
        // adrp x16, +0x1000; ldr x17, [x16, #24]; add x16, x16, #24; br x17
        let code = hex("b0000010 f9400e11 91006210 d61f0220");
        assert_eq!(instructions(&code, 0x2100).last().unwrap().target, Some(Target::Slot(0x3018)));
    }

    #[test]
    fn the_base_of_a_jump_table_is_no_functions_address() {
        let taken = |code| instructions(&hex(code), 0x100).find_map(|it| it.taken_address);
        assert_eq!(
            taken("10000061 8b20a820 d61f0000"),
            None,
            "adr x1, +12; add x0, x1, w0, sxth 2; br x0"
        );
        assert_eq!(
            taken("10000061 f9000001 d65f03c0"),
            Some(0x10c),
            "adr x1, +12; str x1, [x0]; ret"
        );
        assert_eq!(taken("b0000000 91004000"), Some(0x1010), "adrp x0, +0x1000; add x0, x0, #16");
    }
}
