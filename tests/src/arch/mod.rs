//! What the tests must know of the processor.

#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
mod native;

use std::env::consts::ARCH;

pub use self::native::*;
use crate::program;

/// Where Debian keeps its libraries, under the `root` of its files.
pub fn libraries_in(root: &str) -> String {
    format!("{root}/lib/{ARCH}-linux-gnu")
}

/// The directory of a release of glibc that conda-forge has, such as 2.17.
pub fn conda_glibc(release: &str) -> String {
    program(&format!("sysroot_linux-{CONDA}-{release}/{ARCH}-conda-linux-gnu/sysroot/lib64"))
}

/// The directory of the glibc of a `suite` of Debian's that keeps it under `/usr`.
pub fn debian_glibc(suite: &str) -> String {
    libraries_in(&program(&format!("libc6-{suite}/usr")))
}
