//! Fuzzes the parsers of heap dumps and pprof files, and the reports that are made of them.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| memtrace_dumps::fuzz::dumps(bytes));
