//! Fuzzes what users type: times, sizes, rates and URL parameters.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| memtrace_profile::fuzz::typed(bytes));
