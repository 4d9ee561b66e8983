//! What the kernel programs and userspace must agree on: the layout of every map and event, and
//! the logic that both run.
//!
//! Everything here compiles to BPF, so nothing may panic, and every loop has a constant bound.

#![cfg_attr(not(test), no_std)]
#![cfg_attr(target_arch = "bpf", feature(core_intrinsics))]
#![cfg_attr(
    target_arch = "bpf",
    expect(internal_features, reason = "BPF has atomic addition only as an intrinsic")
)]

pub mod address;
pub mod arch;
pub mod event;
pub mod frame;
pub mod kernel;
pub mod ledger;
pub mod memory;
pub mod new_code;
pub mod probe;
pub mod sampling;
pub mod shared;
pub mod table;
pub mod trace;
pub mod walk;
