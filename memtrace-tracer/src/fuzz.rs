//! Feeds any bytes to the parsers of what a target controls. None may panic, or run for ever.

use std::fs::File;
use std::io::Write;

use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::{gate, inspect, process, runtime, symbolize};

fn file_of(bytes: &[u8]) -> File {
    let mut file =
        File::from(memfd_create(c"fuzz", MFdFlags::MFD_CLOEXEC).expect("there is memory"));
    file.write_all(bytes).expect("there is memory");
    file
}

pub fn elf(bytes: &[u8]) {
    inspect::fuzz(file_of(bytes));
}

pub fn process(bytes: &[u8]) {
    process::fuzz(bytes);
    runtime::fuzz_perf_map(&file_of(bytes), &String::from_utf8_lossy(bytes));
    symbolize::fuzz(&String::from_utf8_lossy(bytes));
    gate::fuzz(bytes);
}

/// The bytes are the JVM's memory, from address 0.
pub fn jvm(bytes: &[u8]) {
    runtime::fuzz_jvm(file_of(&[bytes, &[0; 2048]].concat()));
}
