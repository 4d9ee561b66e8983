//! What differs between processors. The other modules use only the names exported here.

#[cfg_attr(bpf_target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(bpf_target_arch = "x86_64", path = "x86_64.rs")]
mod native;

pub(crate) use self::native::*;
