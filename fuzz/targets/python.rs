//! Fuzzes a Python interpreter's memory.

#![no_main]

libfuzzer_sys::fuzz_target!(|edits: &[u8]| memtrace_tracer::fuzz::python(edits));
