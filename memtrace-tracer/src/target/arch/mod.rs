//! What differs between processors, for a process seen from outside.

#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
mod native;

pub use self::native::*;

#[cfg(not(all(target_os = "linux", any(target_arch = "aarch64", target_arch = "x86_64"))))]
compile_error!(
    "memtrace can trace only on Linux, on x86-64 or arm64. Elsewhere, build memtrace-cli alone, which reads recordings"
);
