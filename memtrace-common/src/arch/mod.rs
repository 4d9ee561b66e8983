//! What differs between processors. The rest of the crate uses only the names exported here.
//!
//! The BPF programs are built once for each processor, and `bpf_target_arch` says for which.

pub mod a64;
#[cfg_attr(any(target_arch = "aarch64", bpf_target_arch = "aarch64"), path = "aarch64/mod.rs")]
#[cfg_attr(not(any(target_arch = "aarch64", bpf_target_arch = "aarch64")), path = "x86_64/mod.rs")]
mod native;
mod unwinding;

pub use self::native::*;
pub use self::unwinding::FrameEntry;
