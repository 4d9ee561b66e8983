//! The unwinding step for arm64: from one frame's registers and a rule to its caller's.
//!
//! A call leaves its return address in the link register, `x30`. A function that calls others saves that
//! in its frame, mostly beside the caller's frame pointer, `x29`. The pair is called a *frame record*.

use bytemuck::{Pod, Zeroable};

use super::USER_ADDRESS_BITS;
use crate::arch::unwinding::{FrameEntry, Lazy, goroutine_sp};
use crate::memory::{Memory, Outcome, read};

/// Offsets in the `rt_sigframe` that the kernel pushes for a signal handler.
mod sigframe {
    const X0: u64 = 312;
    pub(super) const FP: u64 = X0 + 8 * 29;
    pub(super) const LR: u64 = X0 + 8 * 30;
    pub(super) const SP: u64 = X0 + 8 * 31;
    pub(super) const PC: u64 = X0 + 8 * 32;
}

/// How to find the canonical frame address: the stack pointer as it was at the function's entry.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Cfa(u8);

impl Cfa {
    /// There is no table here: try the frame pointer.
    pub const UNKNOWN: Self = Self(0);
    /// `sp + offset`.
    pub const SP: Self = Self(1);
    /// `x29 + offset`.
    pub const FP: Self = Self(2);
    /// The return from a signal handler, with every register in an `rt_sigframe`.
    pub const SIGNAL: Self = Self(7);
    /// There is no caller.
    pub const OUTERMOST: Self = Self(8);
    /// The table says something that these rules cannot.
    pub const UNSUPPORTED: Self = Self(9);
    /// Go's `asmcgocall` has left a goroutine's stack, which may move meanwhile. `sp + offset` has how
    /// deep that stack was, the word before has the goroutine, and the frame there takes `extra` bytes.
    pub const GOROUTINE: Self = Self(10);
    /// `sp + offset`, in a function that Go's signal handler has made the interrupted code seem to call. For that
    /// it has pushed 16 bytes, which begin with the link register.
    pub const INJECTED: Self = Self(11);
}

/// Where the caller's value of a register is.
///
/// Clang saves registers at the top of a frame, and GCC and Go at the bottom. So a negative number counts
/// words down from the frame address, and a positive one counts up from the frame's *base*, which is the
/// register that the frame address is counted from.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Saved(i8);

impl Saved {
    pub const UNCHANGED: Self = Self(0);
    pub const LOST: Self = Self(i8::MIN);
    /// This number stands for the base itself. Go keeps the frame pointer in the word below that.
    const AT_BASE: i8 = 2;

    pub const fn below_cfa(words: i8) -> Self {
        Self(-words)
    }

    pub const fn above_base(words: i8) -> Self {
        Self(Self::AT_BASE + words)
    }

    /// At `offset` bytes from a frame address that lies `frame_bytes` above the base.
    pub fn at(offset: i64, frame_bytes: i64) -> Self {
        let words = |bytes: i64| i8::try_from(bytes / 8).ok().filter(|_| bytes % 8 == 0);
        let from_base =
            offset.saturating_add(frame_bytes).saturating_add(8 * i64::from(Self::AT_BASE));
        match (words(offset), words(from_base)) {
            (Some(words @ -127..0), _) | (_, Some(words @ 1..)) => Self(words),
            _ => Self::LOST,
        }
    }

    /// The register must be neither unchanged nor lost.
    #[inline(always)]
    fn address(self, cfa: u64, base: u64) -> u64 {
        let origin = if self.0 < 0 { cfa } else { base.wrapping_sub(8 * Self::AT_BASE as u64) };
        origin.wrapping_add_signed(i64::from(self.0) * 8)
    }
}

/// One row of an unwind table.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Rule {
    pub offset: i32,
    pub cfa: Cfa,
    pub extra: u8,
    pub fp: Saved,
    pub lr: Saved,
}

impl Rule {
    pub const UNKNOWN: Self = Self::new(Cfa::UNKNOWN, 0);
    /// The rule for code that has pushed nothing since it was called.
    pub const NO_FRAME: Self = Self::new(Cfa::SP, 0);
    /// The rule for code whose frame begins with the return address and the frame pointer.
    pub const FRAMED: Self =
        Self { fp: Saved::below_cfa(2), lr: Saved::below_cfa(1), ..Self::new(Cfa::FP, 16) };

    pub const fn new(cfa: Cfa, offset: i32) -> Self {
        Self { offset, cfa, extra: 0, fp: Saved::UNCHANGED, lr: Saved::UNCHANGED }
    }

    #[inline(always)]
    pub fn from_bits(bits: u64) -> Self {
        bytemuck::cast(bits)
    }

    pub fn to_bits(self) -> u64 {
        bytemuck::cast(self)
    }

    #[inline(always)]
    fn has_record(self) -> bool {
        self.lr.0 == self.fp.0.wrapping_add(1) && !matches!(self.fp, Saved::UNCHANGED | Saved::LOST)
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Registers {
    /// An address inside the frame's current instruction.
    pub pc: u64,
    pub sp: u64,
    pub entry: FrameEntry,
    fp: Lazy,
    /// This is 0 in a frame that is in a call, since the call has overwritten it.
    lr: u64,
    /// With pointer authentication, the bits of a return address above these are its signature.
    address_bits: u32,
    /// Nonzero if the last step went by a frame record. That may lie anywhere in its frame, so `sp` may be
    /// too low.
    is_sp_guessed: u32,
}

impl Registers {
    #[inline(always)]
    pub fn new(pc: u64, sp: u64, fp: u64, lr: u64, address_bits: u32) -> Self {
        let (entry, fp) = (FrameEntry::CALLING, Lazy::known(fp));
        Self { pc, sp, entry, fp, lr, address_bits, is_sp_guessed: 0 }
    }

    /// The same, for a frame of which nothing more is known than these three.
    pub fn plain(pc: u64, sp: u64, frame_pointer: u64) -> Self {
        Self::new(pc, sp, frame_pointer, 0, USER_ADDRESS_BITS)
    }

    /// Goes on with the stack pointer that a runtime has recorded for the frame.
    #[inline(always)]
    pub(crate) fn set_sp(&mut self, sp: u64) {
        (self.sp, self.is_sp_guessed) = (sp, 0);
    }

    #[inline(always)]
    pub(super) fn link(&self) -> u64 {
        self.lr
    }

    /// Moves to the caller, or says why there is none to move to.
    #[inline(always)]
    pub fn step(&mut self, mut rule: Rule, memory: &impl Memory) -> Result<(), Outcome> {
        let is_guessed = rule.cfa == Cfa::UNKNOWN;
        let base = match rule.cfa {
            // A function that saves a whole record points its frame pointer there.
            Cfa::SP if self.is_sp_guessed != 0 && rule.has_record() => {
                let record_above_sp = rule.fp.address(rule.offset as u64, 0);
                self.frame_pointer(memory).map_or(self.sp, |it| it.wrapping_sub(record_above_sp))
            }
            Cfa::SP | Cfa::INJECTED => self.sp,
            Cfa::FP => self.fp.get(memory)?,
            Cfa::GOROUTINE => {
                let depth_at = self.sp.wrapping_add_signed(rule.offset.into());
                rule.offset = rule.extra.into();
                goroutine_sp(depth_at.wrapping_sub(8), depth_at, memory)?
            }
            Cfa::UNKNOWN => {
                rule = Rule::FRAMED;
                self.frame_pointer(memory)?
            }
            Cfa::SIGNAL => return self.leave_signal_handler(memory),
            Cfa::OUTERMOST => return Err(Outcome::Complete),
            _ => return Err(Outcome::NoRule),
        };
        let cfa = base.wrapping_add_signed(rule.offset.into());
        // The kernel's `prepare_uretprobe` notes the stack pointer at the entry, which is the frame address.
        let signed = match (memory.replaced_return_address(cfa), rule.lr) {
            (Some(original), _) => original,
            (None, Saved::UNCHANGED) if self.lr != 0 => self.lr,
            (None, Saved::UNCHANGED | Saved::LOST) => return Err(Outcome::NoRule),
            (None, saved) => {
                memory.read_upwards(saved.address(cfa, base)).ok_or(Outcome::Unreadable)?
            }
        };
        let return_address = signed & !(u64::MAX << (self.address_bits & 63));
        if return_address == 0 {
            return Err(Outcome::Complete);
        }
        match rule.fp {
            Saved::UNCHANGED => {}
            Saved::LOST => self.fp = Lazy::known(0),
            saved => self.fp = Lazy::at(saved.address(cfa, base)),
        }
        (self.pc, self.sp, self.lr) = (return_address - 1, cfa, 0);
        (self.entry, self.is_sp_guessed) = (FrameEntry::CALLING, is_guessed.into());
        if rule.cfa == Cfa::INJECTED {
            (self.pc, self.sp, self.lr) =
                (return_address, cfa.wrapping_add(16), read(memory, cfa)?);
            self.entry = FrameEntry::INTERRUPTED;
        }
        Ok(())
    }

    /// Go keeps its record just below the stack pointer, so that word counts as part of the frame.
    #[inline(always)]
    pub(crate) fn frame_pointer(&self, memory: &impl Memory) -> Result<u64, Outcome> {
        self.fp.frame_pointer(self.sp.wrapping_sub(8), memory)
    }

    #[inline(always)]
    fn leave_signal_handler(&mut self, memory: &impl Memory) -> Result<(), Outcome> {
        let frame = self.sp;
        // An interrupted instruction is no return address, so nothing is subtracted.
        self.pc = read(memory, frame.wrapping_add(sigframe::PC))?;
        self.lr = read(memory, frame.wrapping_add(sigframe::LR))?;
        self.set_sp(read(memory, frame.wrapping_add(sigframe::SP))?);
        self.fp = Lazy::at(frame.wrapping_add(sigframe::FP));
        self.entry = FrameEntry::INTERRUPTED;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn leaf() -> Registers {
        Registers::new(0x40, 0x1000, 0x1040, 0x55, 48)
    }

    /// The rule for a frame of this size, with its record so far below the frame address.
    fn framed(cfa: Cfa, bytes: i32, record: i64) -> Rule {
        let saved = |offset| Saved::at(offset, bytes.into());
        Rule { fp: saved(-record), lr: saved(8 - record), ..Rule::new(cfa, bytes) }
    }

    #[test]
    fn a_record_is_found_at_either_end_of_a_large_frame() {
        for (rule, record, cfa) in [
            (framed(Cfa::SP, 32, 32), 0x1000, 0x1020),
            (framed(Cfa::SP, 1 << 20, 1 << 20), 0x1000, 0x10_1000),
            (framed(Cfa::SP, 1 << 20, 16), 0x10_0ff0, 0x10_1000),
            (framed(Cfa::FP, 0x4000, 0x4000), 0x1040, 0x5040),
            (Rule::UNKNOWN, 0x1040, 0x1050),
        ] {
            let (mut registers, memory) = (leaf(), [(record, 0x3000), (record + 8, 0x77)]);
            assert_eq!(registers.step(rule, &memory), Ok(()), "{rule:?}");
            assert_eq!((registers.pc, registers.sp), (0x76, cfa), "{rule:?}");
            assert_eq!(registers.fp.get(&memory), Ok(0x3000), "{rule:?}");
        }
    }

    #[test]
    fn only_the_innermost_frame_returns_through_the_link_register() {
        let mut registers = leaf();
        assert_eq!((registers.step(Rule::NO_FRAME, &[]), registers.pc), (Ok(()), 0x54));
        assert_eq!(registers.step(Rule::NO_FRAME, &[]), Err(Outcome::NoRule));
    }

    #[test]
    fn a_signature_is_taken_off_whatever_the_size_of_the_address_space() {
        for (bits, signed) in [(48, 0x0055_0000_0000_0077), (39, 0x0055_aa80_0000_0077)] {
            let mut registers = Registers::new(0x40, 0x1000, 0, 0, bits);
            registers.step(framed(Cfa::SP, 16, 16), &[(0x1008, signed)]).unwrap();
            assert_eq!(registers.pc, 0x76);
        }
    }

    #[test]
    fn after_code_without_a_table_the_next_frame_is_found_by_its_record() {
        let memory = [(0x1040, 0x1100), (0x1048, 0x77), (0x1108, 0x88)];
        let mut registers = leaf();
        registers.step(Rule::UNKNOWN, &memory).unwrap();
        registers.step(framed(Cfa::SP, 48, 48), &memory).unwrap();
        assert_eq!((registers.pc, registers.sp), (0x87, 0x1130));
    }

    #[test]
    fn a_signal_frame_resumes_at_the_interrupted_instruction_with_its_link_register() {
        let memory = [(0x1000 + 568, 0x500), (0x1000 + 560, 0x9000), (0x1000 + 552, 0x99)];
        let mut registers = leaf();
        registers.step(Rule::new(Cfa::SIGNAL, 0), &memory).unwrap();
        assert_eq!((registers.pc, registers.sp), (0x500, 0x9000));
        assert_eq!((registers.step(Rule::NO_FRAME, &memory), registers.pc), (Ok(()), 0x98));
    }
}
