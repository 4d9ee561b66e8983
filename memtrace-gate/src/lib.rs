//! The sampling gate: code that runs inside a target, counts the bytes that it allocates, and lets
//! only sampled blocks and their frees reach a probe. docs/gate.md tells what that changes.
//!
//! One instruction of each allocator function, chosen in `prologue`, becomes a jump to a `stub`.
//! The stub decides in a few instructions whether the call is of interest. If so it goes on to
//! `gate.s`; if not, back into the function. CPython calls its allocator through pointers, so there a
//! `redirect` leads to the stub, and no code changes.

mod arch;
#[cfg(feature = "image")]
mod image;
pub mod layout;
mod plan;
#[cfg(feature = "image")]
mod redirect;
#[cfg(feature = "image")]
pub mod runtime;
#[cfg(feature = "image")]
mod unwind;

pub use self::arch::{Prologue, REACH};
pub use self::plan::{GatePlan, GatedFunction, Operation};
#[cfg(feature = "image")]
pub use self::{
    image::{GateImage, Patch, patches_in, redirects_in},
    redirect::{AllocatorTable, Redirect},
    unwind::unwind_rules,
};
