//! What differs between processors. Only the code of the processor that memtrace runs on is decoded.

#[cfg_attr(target_arch = "aarch64", path = "aarch64/mod.rs")]
#[cfg_attr(not(target_arch = "aarch64"), path = "x86_64/mod.rs")]
mod native;

pub(crate) use self::native::*;
