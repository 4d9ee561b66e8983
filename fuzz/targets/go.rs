//! Fuzzes a Go program's table of functions, and its heap profile.

#![no_main]

libfuzzer_sys::fuzz_target!(|edits: &[u8]| memtrace_tracer::fuzz::go(edits));
