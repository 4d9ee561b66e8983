//! Runs every reader of a JVM on memory that is the fuzzer's.

use super::*;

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
        include_str!("mod.rs"),
        include_str!("code_cache.rs"),
        include_str!("compiled.rs"),
        include_str!("methods.rs"),
    ];
    let quoted = sources
        .into_iter()
        .flat_map(|source| source.split('"'))
        .filter(|text| text.len() < 50 && !text.contains(' '));
    let structs = Structs::invented(quoted.zip(memory.bytes(128)));
    let jvm = Jvm::new(&structs, memory).ok()?;
    let mut runtime = HotSpot { variables: HashMap::new(), state: State::Known(Box::new(jvm)) };
    runtime.refresh(memory);
    let walker = *runtime.walker()?;
    let mut registers = memtrace_common::unwind::Registers::new(
        memory.read(96)?,
        memory.read(104)?,
        memory.read(112)?,
        0,
    );
    for _ in 0..8 {
        let mut frame = Frame(memory.read(120)?);
        let stepped = walker.step(&mut registers, memory, &mut frame, &mut 0);
        runtime.functions(frame, memory);
        stepped.ok()?;
    }
    Some(())
}
