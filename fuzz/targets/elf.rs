//! Fuzzes an ELF file: its unwind tables, its instructions, its allocator and the gate for that.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| memtrace_tracer::fuzz::elf(bytes));
