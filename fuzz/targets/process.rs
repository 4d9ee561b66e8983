//! Fuzzes what else a target controls: its perf map, `/proc` lines, symbols, seccomp filters and a gate's manifest.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| memtrace_tracer::fuzz::process(bytes));
