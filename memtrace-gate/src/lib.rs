//! The sampling gate: code that runs inside a target, counts the bytes that it allocates, and lets
//! only sampled blocks and their frees reach a probe. docs/gate.md tells what that changes.
//!
//! One instruction of each allocator function, chosen in `prologue`, becomes a jump to a `stub`.
//! The stub decides in a few instructions whether the call is of interest. If so it goes on to
//! `gate.s`; if not, back into the function.

mod image;
pub mod layout;
mod prologue;
mod runtime;
mod stub;

pub use image::{Blueprint, Function, Image, Patch, Purpose, patches_in};
pub use prologue::Prologue;
pub use runtime::{Probes, installer, probes};
