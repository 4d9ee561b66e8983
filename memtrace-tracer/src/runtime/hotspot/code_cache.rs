//! Finds a JVM's code, and describes it for the walker.

use anyhow::Result;
use bytemuck::Zeroable;
use memtrace_common::arch::{self, USER_ADDRESS_BITS};
use memtrace_common::memory::Memory;
use memtrace_common::walk::hotspot::{BlobAddress, Heap, MAX_HEAPS, Walker};

use super::structs::{Field, Structs};
use crate::target::TargetMemory;

pub(super) const CALL_STUB_RETURN: &str = "StubRoutines::_call_stub_return_address";

/// HotSpot allows no more.
const MAX_BYTES: u64 = 2 << 30;

enum Heaps {
    One { variable: u64 },
    List { variable: u64, length: Field, data: Field },
}

pub(super) struct CodeCache {
    /// With its offsets filled in, and no address yet.
    blank: Walker,
    heaps: Heaps,
    heap_start: Field,
    heap_end: Field,
    segment_map: Field,
    log2_segment_bytes: Field,
    interpreter: u64,
    interpreter_start: Field,
    interpreter_length: Field,
    call_stub_return: u64,
}

pub(super) fn blob_address(field: Field) -> BlobAddress {
    BlobAddress { field: field.offset, is_offset: (field.width < 8).into() }
}

impl CodeCache {
    pub(super) fn new(structs: &Structs, major: u64) -> Result<Self> {
        let offset = |path| structs.field(path).map(|field| field.offset);
        let space = |part, outer| anyhow::Ok(structs.field(part)?.within(structs.field(outer)?));
        let heaps = match structs.address("CodeCache::_heaps") {
            Ok(variable) => Heaps::List {
                variable,
                length: structs.either("GrowableArrayBase::_len", "GenericGrowableArray::_len")?,
                data: structs.field("GrowableArray<int>::_data")?,
            },
            Err(_) => Heaps::One { variable: structs.address("CodeCache::_heap")? },
        };
        let blank = Walker {
            bytecode_pointer: arch::hotspot::bytecode_pointer(major),
            heap_block_bytes: structs.size("HeapBlock")?,
            const_method_bytes: structs.size("ConstMethod")?,
            method_const: offset("Method::_constMethod")?,
            const_method_code_size: offset("ConstMethod::_code_size")?,
            blob_code: blob_address(
                structs.either("CodeBlob::_code_begin", "CodeBlob::_code_offset")?,
            ),
            blob_frame_complete: offset("CodeBlob::_frame_complete_offset")?,
            blob_frame_words: offset("CodeBlob::_frame_size")?,
            nmethod_compile_id: offset("nmethod::_compile_id")?,
            nmethod_original_pc: offset("nmethod::_orig_pc_offset")?,
            nmethod_stubs: offset("nmethod::_stub_offset")?,
            ..Walker::zeroed()
        };
        Ok(Self {
            blank,
            heaps,
            heap_start: space("VirtualSpace::_low_boundary", "CodeHeap::_memory")?,
            heap_end: space("VirtualSpace::_high_boundary", "CodeHeap::_memory")?,
            segment_map: space("VirtualSpace::_low_boundary", "CodeHeap::_segmap")?,
            log2_segment_bytes: structs.field("CodeHeap::_log2_segment_size")?,
            interpreter: structs.address("AbstractInterpreter::_code")?,
            interpreter_start: structs.field("StubQueue::_stub_buffer")?,
            interpreter_length: structs.field("StubQueue::_buffer_limit")?,
            call_stub_return: structs.address(CALL_STUB_RETURN)?,
        })
    }

    /// `None` until the JVM has an interpreter.
    pub(super) fn walker(&self, memory: &TargetMemory) -> Option<Walker> {
        let interpreter = memory.read(self.interpreter)?;
        let mut walker = Walker {
            interpreter_start: self.interpreter_start.get(interpreter, memory)?,
            interpreter_length: self.interpreter_length.get(interpreter, memory)?,
            call_stub_return: memory.read(self.call_stub_return)?,
            ..self.blank
        };
        let (pointers, count) = match self.heaps {
            Heaps::One { variable } => (variable, 1),
            Heaps::List { variable, length, data } => {
                let list = memory.read(variable)?;
                (data.get(list, memory)?, (length.get(list, memory)? as usize).min(MAX_HEAPS))
            }
        };
        let (mut lowest, mut highest) = (u64::MAX, 0);
        for (index, slot) in walker.heaps[..count].iter_mut().enumerate() {
            let heap = memory.read(pointers.checked_add(8 * index as u64)?)?;
            let (start, end) =
                (self.heap_start.get(heap, memory)?, self.heap_end.get(heap, memory)?);
            *slot = Heap {
                start,
                length: end.checked_sub(start)?,
                segment_map: self.segment_map.get(heap, memory)?,
                log2_segment_bytes: self.log2_segment_bytes.get(heap, memory)?,
            };
            (lowest, highest) = (lowest.min(start), highest.max(end));
        }
        (walker.code_start, walker.code_length) = (lowest, highest.checked_sub(lowest)?);
        (walker.code_length <= MAX_BYTES && highest < 1 << USER_ADDRESS_BITS).then_some(walker)
    }
}
