//! Fuzzes the memory that a survey reads.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| memtrace_tracer::fuzz::heap(bytes));
