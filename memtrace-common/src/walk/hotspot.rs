//! The unwinding step for HotSpot's code cache.
//!
//! A native walk arrives here with the very stack and frame pointers that HotSpot would have saved
//! in its frame anchor, and leaves again through the call stub. So no thread need be looked up, and
//! native and Java frames interleave by themselves.

use bytemuck::{Pod, Zeroable};

use crate::arch::hotspot::{METHOD, SENDER_SP, bare_return_address, compiled_frame, partial_frame};
use crate::arch::{FrameEntry, Registers, Rule};
use crate::frame::{Frame, ModuleId};
use crate::memory::{Memory, Outcome, read};

pub const MAX_HEAPS: usize = 4;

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
    /// These two span all of the heaps.
    pub code_start: u64,
    pub code_length: u64,
    pub heaps: [Heap; MAX_HEAPS],
    pub interpreter_start: u64,
    pub interpreter_length: u64,
    /// Where every call from native code into Java returns to.
    pub call_stub_return: u64,
    /// An interpreted frame keeps its position this many bytes below its frame pointer.
    pub bytecode_pointer: u64,
    pub heap_block_bytes: u64,
    pub const_method_bytes: u64,
    // The rest are offsets of fields in HotSpot's structures.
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
        entry: FrameEntry,
    },
}

impl JavaFrame {
    /// A higher index would make the frame look like one of [`ModuleId::HOTSPOT`].
    pub const NO_BYTECODE: u16 = 0xffdf;
    pub const COMPILE_ID_MASK: u32 = (1 << 26) - 1;
    const COMPILED: u64 = 0xd;
    /// This tag has only three bits, since a method's address takes 45 and its bytecode 16.
    const INTERPRETED: u64 = 0xe;

    #[inline(always)]
    fn pack(self) -> Frame {
        Frame(match self {
            Self::Interpreted { method, bytecode } => {
                Self::INTERPRETED << 60 | u64::from(bytecode) << 45 | method << 16 >> 19
            }
            Self::Compiled { offset, compile_id, entry } => {
                let id = u64::from(compile_id & Self::COMPILE_ID_MASK);
                Self::COMPILED << 60 | (entry.0 & 3) << 58 | id << 32 | u64::from(offset)
            }
        })
    }

    pub fn unpack(Frame(bits): Frame) -> Option<Self> {
        match bits >> 60 {
            Self::INTERPRETED.. if Frame(bits).module() < ModuleId::HOTSPOT => {
                Some(Self::Interpreted { method: bits << 19 >> 16, bytecode: (bits >> 45) as u16 })
            }
            Self::COMPILED => Some(Self::Compiled {
                offset: bits as u32,
                compile_id: (bits >> 32) as u32 & Self::COMPILE_ID_MASK,
                entry: FrameEntry(bits >> 58 & 3),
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
        let position = if registers.entry == FrameEntry::INTERRUPTED { u64::MAX } else { position };
        let bytecode = position.min(JavaFrame::NO_BYTECODE.into()) as u16;
        *frame = JavaFrame::Interpreted { method, bytecode }.pack();
        registers.step(Rule::UNKNOWN, memory)?;
        // The interpreter stretches a compiled caller's frame, to make room for its locals.
        registers.set_sp(read(memory, base.wrapping_sub(SENDER_SP))?);
        registers.entry = FrameEntry::CALLING_MANAGED;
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
        let entry = registers.entry;
        let pc = match entry {
            FrameEntry::INTERRUPTED => registers.pc,
            _ => self.before_deoptimization(blob, registers, memory)?,
        };
        let compile_id = read_int(memory, blob, self.nmethod_compile_id)? as u32;
        let offset = pc.wrapping_sub(self.code_start) as u32;
        *frame = JavaFrame::Compiled { offset, compile_id, entry }.pack();

        let words = read_int(memory, blob, self.blob_frame_words)?;
        let mut rule = compiled_frame(words.wrapping_mul(8));
        if words <= 0 {
            // This is a stub. Most keep a frame pointer, and the smallest have no frame at all.
            if entry == FrameEntry::CALLING_MANAGED {
                return Err(Outcome::NoRule);
            }
            let is_bare = entry == FrameEntry::INTERRUPTED
                && self.holds(bare_return_address(registers, memory)?);
            rule = if is_bare { Rule::NO_FRAME } else { Rule::UNKNOWN };
        } else if entry == FrameEntry::INTERRUPTED {
            match partial_frame(pc, words.wrapping_mul(8), memory)? {
                Some(partial) => rule = partial,
                None if pc < self.frame_complete(blob, memory)? => return Err(Outcome::NoRule),
                None => {}
            }
        }
        registers.step(rule, memory)?;
        if words > 0 {
            registers.entry = FrameEntry::CALLING_MANAGED;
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_java_frame_fits_one_word_and_is_no_files() {
        let entry = FrameEntry::CALLING_MANAGED;
        for frame in [
            JavaFrame::Interpreted { method: 0xffff_ffff_fff8, bytecode: JavaFrame::NO_BYTECODE },
            JavaFrame::Interpreted { method: 8, bytecode: 0 },
            JavaFrame::Compiled { offset: u32::MAX, compile_id: (1 << 26) - 1, entry },
        ] {
            assert_eq!(JavaFrame::unpack(frame.pack()), Some(frame));
            assert!(frame.pack().module().is_hotspot());
        }
    }
}
