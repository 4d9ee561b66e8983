//! The gate's machine code for arm64, and the choice of the instructions that lead into it.

#[cfg(feature = "image")]
mod assembler;
mod prologue;
#[cfg(feature = "image")]
pub(crate) mod stub;

pub use self::prologue::Prologue;

/// A jump reaches this far in either direction.
pub const REACH: u64 = 1 << 27;

/// The source of the code that is the same in every gate. The paths are as seen from `runtime.rs`.
#[cfg(feature = "image")]
macro_rules! source {
    () => {
        concat!(
            include_str!("arch/aarch64/gate.s"),
            include_str!("arch/aarch64/fast_paths.s"),
            include_str!("arch/aarch64/detour.s")
        )
    };
}
#[cfg(feature = "image")]
pub(crate) use source;
