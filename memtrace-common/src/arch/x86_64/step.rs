//! The unwinding step for x86-64: from one frame's registers and a rule to its caller's.

use bytemuck::{Pod, Zeroable};

use crate::arch::unwinding::{FrameEntry, Lazy, goroutine_sp};
use crate::memory::{Memory, Outcome, read};

/// Offsets in the `ucontext_t` that the kernel pushes for a signal handler.
mod ucontext {
    pub(super) const RBP: u64 = 120;
    pub(super) const RBX: u64 = 128;
    pub(super) const RSP: u64 = 160;
    pub(super) const RIP: u64 = 168;
}

/// How to find the canonical frame address: the caller's stack pointer, just above the return
/// address.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Cfa(u8);

impl Cfa {
    /// There is no table here: try the frame pointer.
    pub const UNKNOWN: Self = Self(0);
    /// `rsp + offset`.
    pub const SP: Self = Self(1);
    /// `rbp + offset`.
    pub const BP: Self = Self(2);
    /// `rbx + offset`, as in the dynamic loader's lazy binding.
    pub const BX: Self = Self(3);
    /// `*(rsp + offset) + extra`, as in hand-written cryptography.
    pub const AT_SP: Self = Self(4);
    /// `*(rbp + offset) + extra`, as in a realigned frame.
    pub const AT_BP: Self = Self(5);
    /// A PLT stub: `rsp + offset`, and one word more from its `extra`th byte on.
    pub const PLT: Self = Self(6);
    /// The return from a signal handler, with every register in a `ucontext_t`.
    pub const SIGNAL: Self = Self(7);
    /// There is no caller.
    pub const OUTERMOST: Self = Self(8);
    /// The table says something that these rules cannot.
    pub const UNSUPPORTED: Self = Self(9);
    /// Go's `asmcgocall` has left a goroutine's stack, which may move meanwhile. `rsp + offset` has how
    /// deep that stack was, the next word has the goroutine, and the frame there takes `extra` bytes.
    pub const GOROUTINE: Self = Self(10);
}

/// Where the caller's value of a register is: so many words from the frame address, or as below.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Saved(pub i8);

impl Saved {
    pub const UNCHANGED: Self = Self(0);
    pub const LOST: Self = Self(i8::MIN);
    /// At the address in `rbp`.
    pub const AT_BP: Self = Self(i8::MAX);

    /// At `offset` bytes from the frame address.
    pub fn at(offset: i64) -> Self {
        match i8::try_from(offset / 8) {
            Ok(words @ ..0) if offset % 8 == 0 => Self(words),
            _ => Self::LOST,
        }
    }

    #[inline(always)]
    fn restore(self, register: &mut Lazy, cfa: u64, bp: u64) {
        match self {
            Self::UNCHANGED => {}
            Self::LOST => *register = Lazy::known(0),
            Self::AT_BP => *register = Lazy::at(bp),
            Self(words) => *register = Lazy::at(cfa.wrapping_add_signed(i64::from(words) * 8)),
        }
    }
}

/// One row of an unwind table.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Rule {
    pub offset: i32,
    pub cfa: Cfa,
    pub extra: u8,
    pub bp: Saved,
    pub bx: Saved,
}

impl Rule {
    pub const UNKNOWN: Self = Self::new(Cfa::UNKNOWN, 0);
    /// The rule for code that has pushed nothing since it was called.
    pub const NO_FRAME: Self = Self::new(Cfa::SP, 8);
    /// The rule for code whose frame begins with the return address and the frame pointer.
    pub const FRAMED: Self = Self::UNKNOWN;

    pub const fn new(cfa: Cfa, offset: i32) -> Self {
        Self { offset, cfa, extra: 0, bp: Saved::UNCHANGED, bx: Saved::UNCHANGED }
    }

    #[inline(always)]
    pub fn from_bits(bits: u64) -> Self {
        bytemuck::cast(bits)
    }

    pub fn to_bits(self) -> u64 {
        bytemuck::cast(self)
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Registers {
    /// An address inside the frame's current instruction.
    pub pc: u64,
    pub sp: u64,
    pub entry: FrameEntry,
    bp: Lazy,
    bx: Lazy,
}

impl Registers {
    #[inline(always)]
    pub fn new(pc: u64, sp: u64, bp: u64, bx: u64) -> Self {
        Self { pc, sp, entry: FrameEntry::CALLING, bp: Lazy::known(bp), bx: Lazy::known(bx) }
    }

    /// The same, for a frame of which nothing more is known than these three.
    pub fn plain(pc: u64, sp: u64, frame_pointer: u64) -> Self {
        Self::new(pc, sp, frame_pointer, 0)
    }

    /// Goes on with the stack pointer that a runtime has recorded for the frame.
    #[inline(always)]
    pub(crate) fn set_sp(&mut self, sp: u64) {
        self.sp = sp;
    }

    /// Moves to the caller, or says why there is none to move to.
    #[inline(always)]
    pub fn step(&mut self, mut rule: Rule, memory: &impl Memory) -> Result<(), Outcome> {
        let base = match rule.cfa {
            Cfa::SP | Cfa::AT_SP | Cfa::GOROUTINE => self.sp,
            Cfa::BP | Cfa::AT_BP => self.bp.get(memory)?,
            Cfa::BX => self.bx.get(memory)?,
            Cfa::PLT if self.pc & 15 >= u64::from(rule.extra) => self.sp.wrapping_add(8),
            Cfa::PLT => self.sp,
            Cfa::UNKNOWN => {
                rule = Rule { bp: Saved(-2), bx: Saved::LOST, ..Rule::new(Cfa::BP, 16) };
                self.frame_pointer(memory)?
            }
            Cfa::SIGNAL => return self.leave_signal_handler(memory),
            Cfa::OUTERMOST => return Err(Outcome::Complete),
            _ => return Err(Outcome::NoRule),
        };
        let mut cfa = base.wrapping_add_signed(rule.offset.into());
        if matches!(rule.cfa, Cfa::AT_SP | Cfa::AT_BP) {
            cfa = read(memory, cfa)?.wrapping_add(rule.extra.into());
        } else if rule.cfa == Cfa::GOROUTINE {
            cfa = goroutine_sp(cfa.wrapping_add(8), cfa, memory)?.wrapping_add(rule.extra.into());
        }
        let slot = cfa.wrapping_sub(8);
        let return_address = memory.replaced_return_address(slot);
        let return_address =
            return_address.or_else(|| memory.read_upwards(slot)).ok_or(Outcome::Unreadable)?;
        if return_address == 0 {
            return Err(Outcome::Complete);
        }
        rule.bp.restore(&mut self.bp, cfa, base);
        rule.bx.restore(&mut self.bx, cfa, base);
        self.pc = return_address - 1;
        self.sp = cfa;
        self.entry = FrameEntry::CALLING;
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn frame_pointer(&self, memory: &impl Memory) -> Result<u64, Outcome> {
        self.bp.frame_pointer(self.sp, memory)
    }

    #[inline(always)]
    fn leave_signal_handler(&mut self, memory: &impl Memory) -> Result<(), Outcome> {
        let context = self.sp;
        // An interrupted instruction is no return address, so nothing is subtracted.
        self.pc = read(memory, context.wrapping_add(ucontext::RIP))?;
        self.sp = read(memory, context.wrapping_add(ucontext::RSP))?;
        self.bp = Lazy::at(context.wrapping_add(ucontext::RBP));
        self.bx = Lazy::at(context.wrapping_add(ucontext::RBX));
        self.entry = FrameEntry::INTERRUPTED;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(pc: u64) -> Registers {
        Registers::new(pc, 0x1000, 0x1040, 0x1080)
    }

    #[test]
    fn each_kind_of_rule_finds_the_return_address() {
        let plt = Rule { extra: 11, ..Rule::new(Cfa::PLT, 8) };
        let cases = [
            (0x40, Rule::new(Cfa::SP, 32), 0x1020),
            (0x40, Rule::new(Cfa::BP, 16), 0x1050),
            (0x40, Rule::new(Cfa::BX, 32), 0x10a0),
            (0x40, Rule::new(Cfa::AT_BP, -8), 0x2000),
            (0x40, Rule { extra: 8, ..Rule::new(Cfa::AT_SP, 0x38) }, 0x2008),
            (0x46, plt, 0x1008),
            (0x4b, plt, 0x1010),
            (0x40, Rule::UNKNOWN, 0x1050),
        ];
        for (pc, rule, cfa) in cases {
            let mut registers = at(pc);
            assert_eq!(registers.step(rule, &[(0x1038, 0x2000), (cfa - 8, 0x77)]), Ok(()));
            assert_eq!((registers.pc, registers.sp), (0x76, cfa), "{rule:?}");
        }
    }

    #[test]
    fn a_saved_frame_pointer_serves_a_later_frame() {
        let memory = [(0x1008, 0x77), (0x1000, 0x3000), (0x3008, 0x88)];
        let mut registers = at(0x40);
        registers.step(Rule { bp: Saved::at(-16), ..Rule::new(Cfa::SP, 16) }, &memory).unwrap();
        registers.step(Rule::new(Cfa::BP, 16), &memory).unwrap();
        assert_eq!((registers.pc, registers.sp), (0x87, 0x3010));
    }

    #[test]
    fn a_signal_frame_resumes_at_the_interrupted_instruction() {
        let mut registers = at(0x40);
        let memory = [(0x1000 + 168, 0x500), (0x1000 + 160, 0x9000)];
        registers.step(Rule::new(Cfa::SIGNAL, 0), &memory).unwrap();
        assert_eq!((registers.pc, registers.sp), (0x500, 0x9000));
    }

    #[test]
    fn a_walk_that_ends_says_why() {
        let end = |mut registers: Registers, rule| registers.step(rule, &[]).unwrap_err();
        assert_eq!(end(at(0), Rule::new(Cfa::OUTERMOST, 0)), Outcome::Complete);
        assert_eq!(end(at(0), Rule::new(Cfa::SP, 8)), Outcome::Unreadable);
        assert_eq!(end(at(0), Rule::new(Cfa::UNSUPPORTED, 0)), Outcome::NoRule);
        assert_eq!(end(Registers::new(0, 0x1000, 5, 0), Rule::UNKNOWN), Outcome::NoRule);
    }
}
