//! Fuzzes the store's encodings of changes and stacks.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| memtrace_profile::fuzz::store(bytes));
