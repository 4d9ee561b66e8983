//! What can be tested only on x86-64. Most servers with arm64 cannot run 32-bit code at all.
#![cfg(target_arch = "x86_64")]

use memtrace_tests::{Running, Scratch, assert_fails, program};

use crate::errors::memtraced;

#[test]
fn a_32_bit_program_is_refused() {
    let (target, scratch) = (Running::target(&[&program("i386")]), Scratch::default());
    assert_fails(
        &mut memtraced(&target.pid(), &scratch.path("data"), &scratch.path("socket")),
        1,
        &["32-bit", "x86-64"],
    );
}
