//! Chooses the one instruction of a function that becomes a jump.
//!
//! Overwriting several would break a thread, or a signal frame, that stands between them. With one,
//! every boundary between instructions survives, and any subset of the patches is a working program.
//! The entry itself is avoided where it can be, since other tools put their breakpoints there.

use std::collections::BTreeSet;

use iced_x86::{
    Code, Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic,
    OpAccess, OpKind, Register, RflagsBits,
};
#[cfg(feature = "image")]
use memtrace_common::arch::{Cfa, Rule, Saved};

pub(crate) const LONG_JUMP: usize = 5;
pub(crate) const SHORT_JUMP: usize = 2;
pub(crate) const ARGUMENTS: [Register; 5] =
    [Register::RDI, Register::RSI, Register::RDX, Register::RCX, Register::R8];
const CALLEE_SAVED: [Register; 6] =
    [Register::RBX, Register::RBP, Register::R12, Register::R13, Register::R14, Register::R15];
const SCRATCH: [Register; 3] = [Register::RAX, Register::R10, Register::R11];
const STATUS_FLAGS: u32 =
    RflagsBits::OF | RflagsBits::SF | RflagsBits::ZF | RflagsBits::CF | RflagsBits::PF;
const MAX_INSTRUCTIONS: usize = 24;
/// The architecture fixes this size, so a plan does not depend on the machine that makes it.
const PAGE_BYTES: u64 = 4096;

/// A function from its entry through the instruction to replace. What comes before that can be
/// undone, and then done again.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Prologue {
    pub(crate) entry: u64,
    pub(crate) bytes: Vec<u8>,
    pub(crate) site: u64,
    /// Dead padding for a long jump, if the site has room only for a short one.
    pub(crate) pad: Option<u64>,
    pub(crate) undo: Undo,
    /// The stub's registers and the flags hold nothing at the site, so its fast path need undo nothing.
    pub(crate) is_clear: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Undo {
    /// How far the stack pointer has moved.
    pub(crate) depth: i32,
    /// The callee-saved registers that have changed, each with the depth at which it was pushed.
    pub(crate) registers: Vec<(Register, i32)>,
}

impl Prologue {
    /// The prologue of a function that stays as it is, since a pointer leads to its stub.
    pub fn untouched(entry: u64) -> Self {
        Self {
            entry,
            bytes: Vec::new(),
            site: entry,
            pad: None,
            undo: Undo::default(),
            is_clear: false,
        }
    }

    /// `arguments` is how many the gate reads. `pad_near` finds five dead bytes that a short jump
    /// ending at the given address can reach.
    pub fn choose(
        code: &[u8],
        entry: u64,
        arguments: usize,
        jump_targets: &BTreeSet<u64>,
        mut pad_near: impl FnMut(u64) -> Option<u64>,
    ) -> Option<Self> {
        let mut effects = Effects { inputs: ARGUMENTS[..arguments].to_vec(), ..Effects::default() };
        let mut candidates = Vec::new();
        for instruction in Decoder::with_ip(64, code, entry, DecoderOptions::NONE)
            .into_iter()
            .take(MAX_INSTRUCTIONS)
        {
            let site = instruction.ip();
            if instruction.is_invalid() || site != entry && jump_targets.contains(&site) {
                break;
            }
            // A write that crosses pages could be cut in two by the writer's death.
            if can_move(&instruction) && site % PAGE_BYTES + LONG_JUMP as u64 <= PAGE_BYTES {
                let is_clear = instruction.rflags_read() == 0
                    && instruction.rflags_modified() & STATUS_FLAGS == STATUS_FLAGS
                    && !SCRATCH.iter().any(|register| effects.written.contains(register));
                let bytes = code[..(instruction.next_ip() - entry) as usize].to_vec();
                candidates.push((
                    instruction.len(),
                    Self { entry, bytes, site, pad: None, undo: effects.undo.clone(), is_clear },
                ));
            }
            if effects.add(&instruction).is_none() {
                break;
            }
        }
        candidates.sort_by_key(|(length, prologue)| (*length < LONG_JUMP, prologue.site == entry));
        candidates.into_iter().find_map(|(length, prologue)| match length {
            LONG_JUMP.. => Some(prologue),
            _ => Some(Self { pad: Some(pad_near(prologue.site + SHORT_JUMP as u64)?), ..prologue }),
        })
    }

    /// The unwind rule that holds once the first `length` bytes have run.
    #[cfg(feature = "image")]
    pub(crate) fn rule_after(&self, length: usize) -> Rule {
        let mut effects = Effects::default();
        for instruction in Decoder::new(64, &self.bytes[..length], DecoderOptions::NONE) {
            effects.add(&instruction);
        }
        let Undo { depth, registers } = effects.undo;
        let [bp, bx] = [Register::RBP, Register::RBX].map(|wanted| {
            let changed = registers.iter().find(|(register, _)| *register == wanted);
            changed.map_or(Saved::UNCHANGED, |&(_, depth)| Saved::at(-8 - i64::from(depth)))
        });
        Rule { bp, bx, ..Rule::new(Cfa::SP, 8 + depth) }
    }
}

/// A direct call can, since the stub pushes the return address that it would have.
fn can_move(instruction: &Instruction) -> bool {
    // A store to thread-local storage may announce a restartable sequence, which must follow at once.
    let is_announcement =
        instruction.segment_prefix() == Register::FS && instruction.op0_kind() == OpKind::Memory;
    instruction.len() >= SHORT_JUMP
        && !is_announcement
        && instruction.mnemonic() != Mnemonic::Endbr64
        && (instruction.is_jcc_short_or_near()
            || instruction.is_call_near()
            || matches!(
                instruction.flow_control(),
                FlowControl::Next | FlowControl::UnconditionalBranch | FlowControl::IndirectBranch
            ))
}

#[derive(Default)]
struct Effects {
    /// Registers whose value on entry is needed.
    inputs: Vec<Register>,
    written: Vec<Register>,
    pushed: Vec<(Register, i32)>,
    undo: Undo,
}

impl Effects {
    /// `None` if the instruction cannot be run twice to the same effect.
    fn add(&mut self, instruction: &Instruction) -> Option<()> {
        let first = instruction.op0_register();
        match instruction.code() {
            Code::Push_r64 => {
                self.undo.depth += 8;
                self.pushed
                    .extend((!self.written.contains(&first)).then_some((first, self.undo.depth)));
                return Some(());
            }
            Code::Sub_rm64_imm8 | Code::Sub_rm64_imm32 if first == Register::RSP => {
                self.undo.depth += i32::from(u16::try_from(instruction.immediate(1)).ok()?);
                return Some(());
            }
            _ if instruction.flow_control() != FlowControl::Next => return None,
            _ => {}
        }
        let mut factory = InstructionInfoFactory::new();
        let info = factory.info(instruction);
        let only_reads =
            |access| matches!(access, OpAccess::Read | OpAccess::CondRead | OpAccess::NoMemAccess);
        let is_spill = |memory: &iced_x86::UsedMemory| {
            memory.access() == OpAccess::Write
                && memory.base() == Register::RSP
                && memory.index() == Register::None
        };
        if !info.used_memory().iter().all(|memory| only_reads(memory.access()) || is_spill(memory))
        {
            return None;
        }
        let used = || {
            info.used_registers()
                .iter()
                .map(|used| (used.register().full_register(), used.access()))
        };
        let reads = used().filter(|(register, access)| {
            *access != OpAccess::Write && !self.written.contains(register)
        });
        self.inputs.extend(reads.map(|(register, _)| register).collect::<Vec<_>>());
        for (register, _) in used().filter(|(_, access)| !only_reads(*access)) {
            if CALLEE_SAVED.contains(&register) {
                let saved = *self.pushed.iter().find(|pushed| pushed.0 == register)?;
                self.undo.registers.extend((!self.written.contains(&register)).then_some(saved));
            } else if register == Register::RSP || self.inputs.contains(&register) {
                return None;
            }
            self.written.push(register);
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(code: &[u8], jump_targets: &[u64], pad: Option<u64>) -> Option<Prologue> {
        Prologue::choose(code, 0, 1, &jump_targets.iter().copied().collect(), |_| pad)
    }

    const LOAD: [u8; 7] = [0x48, 0x8b, 0x05, 1, 0, 0, 0];

    #[test]
    fn a_long_instruction_past_the_entry_is_preferred_and_what_precedes_it_is_undone() {
        // push rbp; push rbx; mov rbx, rdi; sub rsp, 16
        let late = choose(
            &[&[0x55, 0x53, 0x48, 0x89, 0xfb, 0x48, 0x83, 0xec, 0x10], &LOAD[..]].concat(),
            &[],
            None,
        )
        .unwrap();
        assert_eq!(
            (late.site, late.undo),
            (9, Undo { depth: 32, registers: vec![(Register::RBX, 16)] })
        );
        assert_eq!(choose(&[LOAD, LOAD].concat(), &[], None).unwrap().site, 7);
        assert_eq!(choose(&[LOAD, LOAD].concat(), &[7], None).unwrap().site, 0);
    }

    #[test]
    fn nothing_is_passed_that_cannot_be_undone() {
        let blockers: [(&[u8], &str); 5] = [
            (&[0x48, 0xff, 0xc7], "inc rdi"),
            (&[0x48, 0x89, 0xc7], "mov rdi, rax"),
            (&[0x48, 0x89, 0xfb], "mov rbx, rdi, unsaved"),
            (&[0x48, 0xff, 0x07], "inc [rdi]"),
            (&[0x48, 0x83, 0xe4, 0xf0], "and rsp, -16"),
        ];
        for (blocker, text) in blockers {
            let code = [blocker, &LOAD].concat();
            assert_eq!(choose(&code, &[], None), None, "{text}");
            assert_eq!(
                choose(&code, &[], Some(40)).map(|short| (short.site, short.pad)),
                Some((0, Some(40))),
                "{text}"
            );
        }
    }

    #[test]
    fn an_indirect_call_is_never_moved() {
        assert_eq!(choose(&[0x50, 0xff, 0x15, 0, 0, 0, 0], &[], Some(40)), None);
    }
}
