//! Puts a sampling gate into a process, steers it, and takes its patches out again.
//!
//! A gate's memory is never unmapped, since a thread or a signal frame may point into it for ever.
//! It describes itself, and is used again by whoever comes next.

mod arch;
mod calls;
mod detach;
mod detour;
mod install;
mod installed;
mod rewrite;
mod room;
mod stops;
mod tables;

pub use self::detach::AbandonedGate;
pub(crate) use self::detach::{PATIENCE, detach, is_patched, remove, remove_all};
pub(crate) use self::install::{Placement, Plan};
pub(crate) use self::installed::{
    Gate, allocator_of, holds, is_gate, open_memory, open_memory_through,
};
pub(crate) use self::rewrite::Edit;
pub(crate) use self::tables::object_tables;
