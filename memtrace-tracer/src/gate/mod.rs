//! Puts a sampling gate into a process, steers it, and takes its patches out again.
//!
//! A gate's memory is never unmapped, since a thread or a signal frame may point into it for ever.
//! It describes itself, and is used again by whoever comes next.

mod arch;
mod detach;
mod install;
mod installed;

pub use self::detach::detach;
pub(crate) use self::detach::remove_abandoned;
pub(crate) use self::install::{Placement, install};
pub(crate) use self::installed::{Gate, is_gate};
