//! The gate's machine code for x86-64, and the choice of the instructions that lead into it.

mod prologue;
#[cfg(feature = "image")]
pub(crate) mod stub;

pub use self::prologue::Prologue;

/// A jump reaches this far in either direction.
pub const REACH: u64 = 1 << 31;

/// The source of the code that is the same in every gate. The paths are as seen from `runtime.rs`.
#[cfg(feature = "image")]
macro_rules! source {
    () => {
        include_str!("arch/x86_64/gate.s")
    };
}
#[cfg(feature = "image")]
pub(crate) use source;
