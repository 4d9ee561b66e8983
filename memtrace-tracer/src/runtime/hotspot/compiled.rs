//! From an address in compiled code to the methods that were inlined there.

use anyhow::Result;
use memtrace_common::arch::FrameEntry;
use memtrace_common::memory::Memory;
use memtrace_common::walk::hotspot::{BlobAddress, JavaFrame, Walker};

use super::code_cache::blob_address;
use super::stream::Stream;
use super::structs::{Field, Structs};
use crate::target::TargetMemory;

const MAX_INLINING: usize = 128;

/// A method, and the index of the bytecode that it is at.
pub(super) type Scope = (u64, Option<u16>);

/// Where an nmethod's debug information lies.
enum Sections {
    /// In the blob, up to JDK 22.
    Inside { descriptors_end: Field, scopes: BlobAddress, metadata: Field },
    /// In blocks of their own, from JDK 25.
    Apart { immutable: Field, scopes: Field, mutable: Field, relocation_bytes: Field },
}

pub(super) struct Compiled {
    name: Field,
    method: Field,
    compile_id: Field,
    descriptors: Field,
    sections: Sections,
    descriptor_bytes: u64,
    descriptor_pc: Field,
    descriptor_scope: Field,
}

/// The addresses of one nmethod's sections.
struct Debug {
    descriptors: u64,
    descriptors_end: u64,
    scopes: u64,
    metadata: u64,
}

impl Compiled {
    pub(super) fn new(structs: &Structs) -> Result<Self> {
        let sections = match structs.field("nmethod::_immutable_data") {
            Ok(immutable) => Sections::Apart {
                immutable,
                scopes: structs.field("nmethod::_scopes_data_offset")?,
                mutable: structs.field("nmethod::_mutable_data")?,
                relocation_bytes: structs.field("nmethod::_relocation_size")?,
            },
            Err(_) => Sections::Inside {
                descriptors_end: structs.field("nmethod::_dependencies_offset")?,
                scopes: blob_address(
                    structs
                        .either("nmethod::_scopes_data_begin", "nmethod::_scopes_data_offset")?,
                ),
                metadata: structs.field("nmethod::_metadata_offset")?,
            },
        };
        Ok(Self {
            name: structs.field("CodeBlob::_name")?,
            method: structs.field("nmethod::_method")?,
            compile_id: structs.field("nmethod::_compile_id")?,
            descriptors: structs.field("nmethod::_scopes_pcs_offset")?,
            sections,
            descriptor_bytes: structs.size("PcDesc")?,
            descriptor_pc: structs.field("PcDesc::_pc_offset")?,
            descriptor_scope: structs.field("PcDesc::_scope_decode_offset")?,
        })
    }

    /// Innermost first, and none for a stub. `None` if no such frame can be there.
    pub(super) fn scopes(
        &self,
        walker: &Walker,
        (pc, compile_id, entry): (u64, u32, FrameEntry),
        is_biased: bool,
        memory: &TargetMemory,
    ) -> Option<Vec<Scope>> {
        // A return address may lie just past the end of its blob.
        let blob = walker.blob_at(pc.wrapping_sub(1), memory).ok()?;
        let name = memory.string_at(blob.checked_add(self.name.offset)?)?;
        if !name.ends_with("nmethod") {
            return (entry != FrameEntry::CALLING_MANAGED).then(Vec::new);
        }
        if self.compile_id.get(blob, memory)? as u32 & JavaFrame::COMPILE_ID_MASK != compile_id {
            return None;
        }
        let whole_method = || Some(vec![(self.method.get(blob, memory)?, None)]);
        if name != "nmethod" {
            return whole_method();
        }
        let debug = self.debug(blob, memory)?;
        let offset = pc.checked_sub(walker.blob_code.get(blob, memory).ok()?)?;
        let Some(mut position) = self.scope_at(offset, &debug, memory).filter(|&scope| scope != 0)
        else {
            // Every call of Java code is described. Elsewhere, only the outermost method is sure.
            return whole_method().filter(|_| entry != FrameEntry::CALLING_MANAGED);
        };
        let mut scopes = Vec::new();
        while position != 0 && scopes.len() < MAX_INLINING {
            let mut stream =
                Stream::new(memory.bytes(debug.scopes.checked_add(position)?), is_biased);
            let (caller, method, bytecode) =
                (stream.unsigned()?, stream.unsigned()?, stream.unsigned()?);
            let slot = debug.metadata.checked_add(8 * u64::from(method.checked_sub(1)?))?;
            scopes.push((memory.read(slot)?, bytecode.saturating_sub(1).try_into().ok()));
            // A caller is always written before its callee.
            position = Some(caller.into()).filter(|&caller| caller < position)?;
        }
        Some(scopes)
    }

    fn debug(&self, blob: u64, memory: &TargetMemory) -> Option<Debug> {
        let from = |base: u64, offset: Field| base.checked_add(offset.get(blob, memory)?);
        Some(match self.sections {
            Sections::Inside { descriptors_end, scopes, metadata } => Debug {
                descriptors: from(blob, self.descriptors)?,
                descriptors_end: from(blob, descriptors_end)?,
                scopes: scopes.get(blob, memory).ok()?,
                metadata: from(blob, metadata)?,
            },
            Sections::Apart { immutable, scopes, mutable, relocation_bytes } => {
                let immutable = immutable.get(blob, memory)?;
                Debug {
                    descriptors: from(immutable, self.descriptors)?,
                    descriptors_end: from(immutable, scopes)?,
                    scopes: from(immutable, scopes)?,
                    metadata: from(mutable.get(blob, memory)?, relocation_bytes)?,
                }
            }
        })
    }

    /// The descriptors are sorted by their offset in the code, which is -1 for the first.
    fn scope_at(&self, offset: u64, debug: &Debug, memory: &TargetMemory) -> Option<u64> {
        let bytes = debug.descriptors_end.checked_sub(debug.descriptors)?;
        let (mut low, mut high) = (0, bytes.checked_div(self.descriptor_bytes)?);
        while low < high {
            let middle = low.midpoint(high);
            let descriptor = debug.descriptors + middle * self.descriptor_bytes;
            match i64::from(self.descriptor_pc.get(descriptor, memory)? as i32)
                .cmp(&(offset as i64))
            {
                std::cmp::Ordering::Less => low = middle + 1,
                std::cmp::Ordering::Greater => high = middle,
                std::cmp::Ordering::Equal => return self.descriptor_scope.get(descriptor, memory),
            }
        }
        None
    }
}
