//! The gate's machine code for x86-64, and the choice of the instructions that lead into it.

mod plan;
pub(crate) mod prologue;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
pub mod runtime;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
pub(crate) mod stub;

pub use self::plan::{GatePlan, GatedFunction, Operation};
pub use self::prologue::Prologue;
