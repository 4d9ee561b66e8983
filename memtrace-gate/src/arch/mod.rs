//! What differs between processors: the gate's machine code, and the instructions that lead into it.

#[cfg_attr(target_arch = "aarch64", path = "aarch64/mod.rs")]
#[cfg_attr(not(target_arch = "aarch64"), path = "x86_64/mod.rs")]
mod native;

pub use self::native::*;
