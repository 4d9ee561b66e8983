//! The unwinding step for HotSpot's code cache on x86-64.
//!
//! A native walk arrives here with the very stack and frame pointers that HotSpot would have saved
//! in its frame anchor, and leaves again through the call stub. So no thread need be looked up, and
//! native and Java frames interleave by themselves.

use core::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::x86_64::read;
use super::{Arrival, Cfa, Frame, Memory, Outcome, Registers, Rule, Saved};

pub const MAX_HEAPS: usize = 4;

/// Where an interpreted frame keeps things, in bytes below its frame pointer.
const SENDER_SP: u64 = 8;
const METHOD: u64 = 24;

/// A byte of a segment map says how far back its block begins, or at least this far.
const FREE_SEGMENT: u64 = 255;
const MAX_HOPS: usize = 24;

/// One part of the code cache.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Heap {
    pub start: u64,
    pub length: u64,
    pub segment_map: u64,
    pub log2_segment_bytes: u64,
}

/// A field of a code blob that holds an address: whole, or as an offset from the blob.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct BlobAddress {
    pub field: u64,
    pub is_offset: u64,
}

impl BlobAddress {
    #[inline(always)]
    pub fn get(&self, blob: u64, memory: &impl Memory) -> Result<u64, Outcome> {
        let word = read(memory, blob.wrapping_add(self.field))?;
        Ok(if self.is_offset == 0 { word } else { blob.wrapping_add(word & 0xffff_ffff) })
    }
}

/// All that a walk must know of one JVM.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Walker {
    /// The span of the heaps.
    pub code_start: u64,
    pub code_length: u64,
    pub heaps: [Heap; MAX_HEAPS],
    pub interpreter_start: u64,
    pub interpreter_length: u64,
    /// Where every call from native code into Java returns to.
    pub call_stub_return: u64,
    /// In bytes below an interpreted frame's pointer.
    pub bytecode_pointer: u64,
    pub heap_block_bytes: u64,
    pub const_method_bytes: u64,
    // The offsets of fields.
    pub method_const: u64,
    pub const_method_code_size: u64,
    pub blob_code: BlobAddress,
    pub blob_frame_complete: u64,
    pub blob_frame_words: u64,
    pub nmethod_compile_id: u64,
    pub nmethod_original_pc: u64,
    pub nmethod_stubs: u64,
}

/// What a frame of this walker holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JavaFrame {
    Interpreted {
        method: u64,
        bytecode: u16,
    },
    /// Code in a blob: a compiled method, or a stub. Addresses are reused, and compile IDs are not.
    Compiled {
        offset: u32,
        compile_id: u32,
        arrival: Arrival,
    },
}

impl JavaFrame {
    pub const NO_BYTECODE: u16 = u16::MAX;
    pub const COMPILE_ID_MASK: u32 = (1 << 26) - 1;
    const COMPILED: u64 = 0xd;
    const INTERPRETED: u64 = 0xe;

    #[inline(always)]
    fn pack(self) -> Frame {
        Frame(match self {
            Self::Interpreted { method, bytecode } => {
                Self::INTERPRETED << 60 | u64::from(bytecode) << 44 | method << 17 >> 20
            }
            Self::Compiled { offset, compile_id, arrival } => {
                let id = u64::from(compile_id & Self::COMPILE_ID_MASK);
                Self::COMPILED << 60 | (arrival.0 & 3) << 58 | id << 32 | u64::from(offset)
            }
        })
    }

    pub fn unpack(Frame(bits): Frame) -> Option<Self> {
        match bits >> 60 {
            Self::INTERPRETED => {
                Some(Self::Interpreted { method: bits << 20 >> 17, bytecode: (bits >> 44) as u16 })
            }
            Self::COMPILED => Some(Self::Compiled {
                offset: bits as u32,
                compile_id: (bits >> 32) as u32 & Self::COMPILE_ID_MASK,
                arrival: Arrival(bits >> 58 & 3),
            }),
            _ => None,
        }
    }
}

#[inline(always)]
fn read_int(memory: &impl Memory, base: u64, field: u64) -> Result<i32, Outcome> {
    Ok(read(memory, base.wrapping_add(field))? as i32)
}

impl Walker {
    /// Says in `frame` what runs at `registers`, and moves to its caller. `salt` changes when an
    /// unloaded method's address goes to another.
    #[inline(always)]
    pub fn step(
        &self,
        registers: &mut Registers,
        memory: &impl Memory,
        frame: &mut Frame,
        salt: &mut u64,
    ) -> Result<(), Outcome> {
        if registers.pc.wrapping_add(1) == self.call_stub_return {
            return registers.step(Rule::UNKNOWN, memory);
        }
        if registers.pc.wrapping_sub(self.interpreter_start) < self.interpreter_length {
            self.leave_interpreter(registers, memory, frame, salt)?;
        } else {
            self.leave_blob(registers, memory, frame)?;
        }
        // Nothing outside the code cache calls into it but through the call stub.
        if self.holds(registers.pc) { Ok(()) } else { Err(Outcome::NoRule) }
    }

    pub fn code(&self) -> Range<u64> {
        self.code_start..self.code_start + self.code_length
    }

    #[inline(always)]
    fn holds(&self, pc: u64) -> bool {
        pc.wrapping_sub(self.code_start) < self.code_length
    }

    #[inline(always)]
    fn leave_interpreter(
        &self,
        registers: &mut Registers,
        memory: &impl Memory,
        frame: &mut Frame,
        salt: &mut u64,
    ) -> Result<(), Outcome> {
        let base = registers.frame_pointer(memory)?;
        let method = read(memory, base.wrapping_sub(METHOD))?;
        let constant = read(memory, method.wrapping_add(self.method_const))?;
        *salt =
            salt.rotate_left(7) ^ read(memory, constant.wrapping_add(self.const_method_code_size))?;
        let position = read(memory, base.wrapping_sub(self.bytecode_pointer))?
            .wrapping_sub(constant.wrapping_add(self.const_method_bytes));
        // The frame's copy of the position is brought up to date only for a call.
        let position = if registers.arrival == Arrival::INTERRUPTED { u64::MAX } else { position };
        let bytecode = position.min(JavaFrame::NO_BYTECODE.into()) as u16;
        *frame = JavaFrame::Interpreted { method, bytecode }.pack();
        registers.step(Rule::UNKNOWN, memory)?;
        // The interpreter stretches a compiled caller's frame, to make room for its locals.
        registers.sp = read(memory, base.wrapping_sub(SENDER_SP))?;
        registers.arrival = Arrival::CALLING_JAVA;
        Ok(())
    }

    #[inline(always)]
    fn leave_blob(
        &self,
        registers: &mut Registers,
        memory: &impl Memory,
        frame: &mut Frame,
    ) -> Result<(), Outcome> {
        let blob = self.blob_at(registers.pc, memory)?;
        let arrival = registers.arrival;
        let pc = match arrival {
            Arrival::INTERRUPTED => registers.pc,
            _ => self.before_deoptimization(blob, registers, memory)?,
        };
        let compile_id = read_int(memory, blob, self.nmethod_compile_id)? as u32;
        let offset = pc.wrapping_sub(self.code_start) as u32;
        *frame = JavaFrame::Compiled { offset, compile_id, arrival }.pack();

        let words = read_int(memory, blob, self.blob_frame_words)?;
        let mut rule = Rule { bp: Saved(-2), ..Rule::new(Cfa::SP, words.wrapping_mul(8)) };
        if words <= 0 {
            // A stub: most keep a frame pointer, and the smallest have no frame at all.
            if arrival == Arrival::CALLING_JAVA {
                return Err(Outcome::NoRule);
            }
            let is_bare =
                arrival == Arrival::INTERRUPTED && self.holds(read(memory, registers.sp)?);
            rule = if is_bare { Rule::new(Cfa::SP, 8) } else { Rule::UNKNOWN };
        } else if arrival == Arrival::INTERRUPTED {
            match partial_frame(read(memory, pc.wrapping_sub(1))?) {
                0 if pc < self.frame_complete(blob, memory)? => return Err(Outcome::NoRule),
                0 => {}
                8 => rule = Rule::new(Cfa::SP, 8),
                bytes => rule.offset = bytes,
            }
        }
        registers.step(rule, memory)?;
        if words > 0 {
            registers.arrival = Arrival::CALLING_JAVA;
        }
        Ok(())
    }

    /// The blob that holds `pc`.
    #[inline(always)]
    pub fn blob_at(&self, pc: u64, memory: &impl Memory) -> Result<u64, Outcome> {
        let heap = self.heaps.iter().find(|heap| pc.wrapping_sub(heap.start) < heap.length);
        let heap = heap.ok_or(Outcome::NoRule)?;
        let shift = heap.log2_segment_bytes & 63;
        let mut entry = heap.segment_map.wrapping_add(pc.wrapping_sub(heap.start) >> shift);
        for _ in 0..MAX_HOPS {
            match read(memory, entry & !7)? >> ((entry & 7) * 8) & 0xff {
                0 => {
                    let block =
                        heap.start.wrapping_add(entry.wrapping_sub(heap.segment_map) << shift);
                    return Ok(block.wrapping_add(self.heap_block_bytes));
                }
                FREE_SEGMENT => break,
                back => entry = entry.wrapping_sub(back),
            }
        }
        Err(Outcome::NoRule)
    }

    /// The return address. One that leads into a method's stubs has been bent to deoptimize it, and
    /// the true one lies in the frame.
    #[inline(always)]
    fn before_deoptimization(
        &self,
        blob: u64,
        registers: &Registers,
        memory: &impl Memory,
    ) -> Result<u64, Outcome> {
        let pc = registers.pc.wrapping_add(1);
        if pc <= blob.wrapping_add(u64::from(read_int(memory, blob, self.nmethod_stubs)? as u32)) {
            return Ok(pc);
        }
        let slot = read_int(memory, blob, self.nmethod_original_pc)?;
        let original = memory.read(registers.sp.wrapping_add_signed(slot.into())).unwrap_or(0);
        // A blob that is no method has other things in these fields.
        Ok(if blob < original && original < pc { original } else { pc })
    }

    #[inline(always)]
    fn frame_complete(&self, blob: u64, memory: &impl Memory) -> Result<u64, Outcome> {
        // The field has 16 bits in newer releases, and -1 means never.
        let offset = read_int(memory, blob, self.blob_frame_complete)? as u16;
        Ok(self.blob_code.get(blob, memory)?.wrapping_add(offset.into()))
    }
}

/// How many bytes a frame has that is being built or taken down, or else 0. `code` begins one byte
/// before the instruction.
#[inline(always)]
fn partial_frame(code: u64) -> i32 {
    match code.to_le_bytes() {
        // The stack bang, `push rbp`, and `ret`.
        [_, 0x89, 0x84, 0x24, _, _, 0xff, 0xff] | [_, 0x55 | 0xc3, ..] => 8,
        // The safepoint poll, in its three forms, after `pop rbp`; and its branch.
        [0x5d, 0x49, 0x3b, ..] | [0x5d, 0x4d, 0x8b, ..] | [0x5d, 0x85, 0x05, ..] => 8,
        [_, 0x41, 0x85, 0x02, 0xc3, ..] | [_, 0x0f, 0x87, _, _, _, _, 0xc3] => 8,
        // Between `push rbp` and `sub rsp`, and at `pop rbp`.
        [0x55, 0x48, 0x81 | 0x83, 0xec, ..] | [_, 0x5d, ..] => 16,
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::unwind::ModuleId;

    #[test]
    fn a_java_frame_fits_one_word_and_is_no_files() {
        let arrival = Arrival::CALLING_JAVA;
        for frame in [
            JavaFrame::Interpreted { method: 0x7fff_ffff_fff8, bytecode: u16::MAX },
            JavaFrame::Interpreted { method: 8, bytecode: 0 },
            JavaFrame::Compiled { offset: u32::MAX, compile_id: (1 << 26) - 1, arrival },
        ] {
            assert_eq!(JavaFrame::unpack(frame.pack()), Some(frame));
            assert!((ModuleId::FIRST_RESERVED..ModuleId::RUNTIME).contains(&frame.pack().module()));
        }
    }
}
