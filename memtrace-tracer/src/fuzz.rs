//! Feeds any bytes to the parsers of what a target controls. None may panic, or run for ever.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use memtrace_binary::{
    Binary, DebugSearch, Inspection, Interests, fuzz_go_table, go_table_seed, memory_file,
    plain_name,
};
use memtrace_common::address::{Address, Bias};
use memtrace_gate::{GateImage, layout, patches_in};

use crate::runtime::{go_fuzz, python_fuzz};
use crate::target::TargetMemory;
use crate::{runtime, survey, target};

fn file_of(bytes: &[u8]) -> File {
    let mut file = memory_file().expect("there is memory");
    file.write_all(bytes).expect("there is memory");
    file
}

pub fn elf(bytes: &[u8]) {
    let search = DebugSearch::nowhere();
    let inspect = || {
        let inspection =
            Inspection::begin(file_of(bytes), Path::new("/libc.so.6"), &search).ok()??;
        let interests =
            Interests { variable_prefixes: runtime::variable_prefixes(), ..Interests::default() };
        let binary = Binary::new(&inspection, &interests).ok()?;
        binary.plan().sites(false);
        let (bias, gate) = (Bias(0x7f00_0000_0000), Address(0x7f00_1000_0000));
        GateImage::build(binary.plan().gate().ok()?, bias, gate)
    };
    inspect();
}

pub fn process(bytes: &[u8]) {
    target::fuzz(bytes);
    runtime::fuzz_perf_map(&file_of(bytes), &String::from_utf8_lossy(bytes));
    plain_name(&String::from_utf8_lossy(bytes));
    let manifest = [&[0; layout::MANIFEST.start as usize][..], bytes].concat();
    for patch in patches_in(&manifest) {
        assert_eq!(patch.original().len(), patch.jump().len());
    }
}

/// The bytes are the JVM's memory, from address 0.
pub fn jvm(bytes: &[u8]) {
    runtime::fuzz_jvm(file_of(&[bytes, &[0; 2048]].concat()));
}

/// Each three bytes of `edits` are an offset and a new byte for it.
fn edited(mut seed: Vec<u8>, edits: &[u8]) -> Vec<u8> {
    let length = seed.len();
    for &[low, high, byte] in edits.as_chunks().0 {
        seed[usize::from(u16::from_le_bytes([low, high])) % length] = byte;
    }
    seed
}

fn memory_of(mut bytes: Vec<u8>) -> TargetMemory {
    bytes.resize(4096, 0);
    TargetMemory::of(file_of(&bytes))
}

/// The bytes are edits to the memory of a Python thread.
pub fn python(edits: &[u8]) {
    python_fuzz::run(&memory_of(edited(python_fuzz::seed(), edits)));
}

/// The bytes are edits to a Go program's table, and to its heap profile.
pub fn go(edits: &[u8]) {
    fuzz_go_table(&edited(go_table_seed(), edits));
    go_fuzz::run(&memory_of(edited(go_fuzz::seed(), edits)));
}

/// The bytes are edits to the memory of a process that has every allocator.
pub fn heap(bytes: &[u8]) {
    survey::fuzz::run(bytes);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_seeds_reach_the_end_of_each_reader() {
        assert_eq!(python_fuzz::run(&memory_of(python_fuzz::seed())).unwrap(), ["f"]);
        assert_eq!(go_fuzz::run(&memory_of(go_fuzz::seed())), Some(64));
        assert_eq!(fuzz_go_table(&go_table_seed()), 1);
    }
}
