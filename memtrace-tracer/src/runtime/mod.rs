//! The runtimes of other languages: how to walk their frames, and what to call those.
//!
//! A runtime that memtrace knows implements [`kind::Runtime`], and has a row in the registry. Any
//! other JIT's code is crossed by frame pointer, and named from its perf map.

mod go;
mod hotspot;
mod kind;
mod node;
mod numbering;
mod perf_map;
mod python;
mod registry;
mod runtimes;

pub(crate) use self::go::{Buckets, MAX_BUCKETS, ProfileRate, Totals, physical_frames};
pub(crate) use self::hotspot::JvmAreas;
pub(crate) use self::python::ObjectAllocator;
pub(crate) use self::registry::variable_prefixes;
pub(crate) use self::runtimes::Runtimes;

#[cfg(feature = "fuzz")]
pub(crate) fn fuzz_perf_map(file: &std::fs::File, name: &str) {
    let _ = file.metadata().and_then(|metadata| perf_map::PerfMap::default().read(file, &metadata));
    hotspot::names::from_perf_map(name);
    node::without_tier(name);
}

#[cfg(feature = "fuzz")]
pub(crate) fn fuzz_jvm(memory: std::fs::File) {
    hotspot::fuzz::run(&crate::target::TargetMemory::of(memory));
}

#[cfg(feature = "fuzz")]
pub(crate) use self::{go::fuzz as go_fuzz, python::fuzz as python_fuzz};
