//! One trace: a process's program from attach to its end.
//!
//! A [`Trace`] is a few owners, each with private fields and all of its methods in one file. It is in
//! the hands of one thread at a time, and changes only in answer to an [`Input`].

mod arenas;
mod carry;
mod clean;
mod code_map;
mod code_table;
mod cohorts;
mod copy_guard;
mod cost_control;
mod description;
mod gating;
mod go_heap;
mod growth;
mod late_changes;
mod library;
mod links;
mod mappings;
mod memory_meter;
mod meter;
mod moved_code;
mod object_gate;
mod probes;
mod protocol;
mod runtime_heaps;
mod snapshot;
mod stacks;
mod whole;

pub(crate) use self::clean::clean;
pub use self::clean::detach;
pub(crate) use self::library::Library;
pub(crate) use self::protocol::{Assignment, Gathering, Input, Report, Turn};
pub(crate) use self::whole::Trace;
