//! Code that no file backs: how to walk it, and what to call it.
//!
//! A runtime that memtrace knows implements [`kind::Runtime`], and has a row in the registry. Any
//! other JIT's code is crossed by frame pointer, and named from its perf map.

mod hotspot;
mod kind;
mod numbering;
mod perf_map;
mod registry;
mod runtimes;

pub(crate) use self::hotspot::JvmAreas;
pub(crate) use self::registry::variable_prefixes;
pub(crate) use self::runtimes::Runtimes;

#[cfg(feature = "fuzz")]
pub(crate) fn fuzz_perf_map(file: &std::fs::File, name: &str) {
    let _ = file.metadata().and_then(|metadata| perf_map::PerfMap::default().read(file, &metadata));
    hotspot::names::from_perf_map(name);
}

#[cfg(feature = "fuzz")]
pub(crate) fn fuzz_jvm(memory: std::fs::File) {
    hotspot::fuzz::run(&crate::target::TargetMemory::of(memory));
}
