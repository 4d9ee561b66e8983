//! Runs every reader of a JVM on memory that is the fuzzer's.

use memtrace_common::arch::Registers;
use memtrace_common::frame::Frame;
use memtrace_common::memory::Memory;

use super::areas::JvmAreas;
use super::jvm::HotSpot;
use super::structs::{Structs, VARIABLE_PREFIX};
use crate::runtime::kind::Runtime;
use crate::target::TargetMemory;

/// No fuzzer would guess tables that name each field, so they are given, with offsets from the memory.
pub(in crate::runtime) fn run(memory: &TargetMemory) -> Option<()> {
    let names = "Structs StructEntryArrayStride StructEntryTypeNameOffset StructEntryFieldNameOffset StructEntryTypeStringOffset \
                 StructEntryOffsetOffset StructEntryAddressOffset Types TypeEntryArrayStride TypeEntryTypeNameOffset \
                 TypeEntrySuperclassNameOffset TypeEntrySizeOffset";
    let variables = names
        .split_whitespace()
        .zip(0..)
        .map(|(name, index)| (format!("{VARIABLE_PREFIX}{name}"), index * 8));
    let _ = Structs::read(&variables.collect(), memory);

    let sources = [
        include_str!("jvm.rs"),
        include_str!("code_cache.rs"),
        include_str!("compiled.rs"),
        include_str!("methods.rs"),
        include_str!("areas.rs"),
    ];
    let quoted = sources
        .into_iter()
        .flat_map(|source| source.split('"'))
        .filter(|text| text.len() < 50 && !text.contains(' '));
    let structs = Structs::invented(quoted.zip(memory.bytes(128)));
    let _ = JvmAreas::with_layout(&structs, memory);
    let mut runtime = HotSpot::with_layout(&structs, memory).ok()?;
    runtime.refresh(memory);
    let walker = *runtime.walker()?.as_hotspot()?;
    let mut registers = Registers::plain(memory.read(96)?, memory.read(104)?, memory.read(112)?);
    for _ in 0..8 {
        let mut frame = Frame(memory.read(120)?);
        let stepped = walker.step(&mut registers, memory, &mut frame, &mut 0);
        runtime.functions(frame, memory);
        stepped.ok()?;
    }
    Some(())
}
