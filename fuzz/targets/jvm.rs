//! Fuzzes a JVM's memory.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| memtrace_tracer::fuzz::jvm(bytes));
