//! The kernel's side of tracing: the programs, their maps, and the links that attach them. No map is
//! reached from outside this module.

mod blocks;
mod closer;
mod collector;
mod cpu;
mod events;
mod hazards;
mod hook;
mod late_map;
mod layout;
mod loaded;
mod map;
mod mapping_hook;
mod names;
mod peek;
mod process_events;
mod programs;
mod selftest;
mod slots;
mod sys;
mod tables;
mod uprobes;

pub(crate) use self::closer::Links;
pub(crate) use self::collector::{Collector, Gathered};
pub(crate) use self::events::{Event, LifeEvent, TraceEvent};
pub(crate) use self::loaded::{Crowd, Kernel, Skips};
pub(crate) use self::mapping_hook::MappingLinks;
pub(crate) use self::names::KernelNames;
pub(crate) use self::peek::Peeker;
pub use self::process_events::ProcessEvents;
pub(crate) use self::slots::{Counters, Totals, TraceSlot};
pub(crate) use self::tables::{Pages, Table};
pub(crate) use self::uprobes::LinkKind;
