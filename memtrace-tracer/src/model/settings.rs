//! The settings that hold for all traces.

use std::path::PathBuf;
use std::time::Duration;

use bitflags::bitflags;
use memtrace_binary::Declaration;

#[derive(Clone, Debug)]
pub struct Settings {
    pub sampling: Sampling,
    /// Without this no process gets a gate, whatever its policy says.
    pub may_patch: bool,
    /// A Go program whose heap profile is off has it turned on, for as long as it is traced.
    pub turns_go_profile_on: bool,
    /// The most live blocks to keep for one process.
    pub max_blocks: u32,
    /// The number of CPU samples for each second that a thread runs; 0 for none.
    pub cpu_hz: u32,
    pub follows_children: bool,
    pub debug_dirs: Vec<PathBuf>,
    /// The directory for the files from debuginfod, and the most that they may take there.
    pub debug_cache: PathBuf,
    pub debug_cache_bytes: u64,
    /// The allocators that the user has described.
    pub declarations: Vec<Declaration>,
    /// Tracing stops after this long.
    pub duration: Option<Duration>,
    pub debug: DebugSwitches,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sampling {
    Auto,
    Exact,
    /// The mean number of bytes between samples.
    Every(u64),
}

impl Sampling {
    pub const MAX_INTERVAL: u64 = memtrace_common::sampling::MAX_INTERVAL;
}

bitflags! {
    /// Switches that make a kernel, a JVM or a processor pass for another. CONTRIBUTING.md describes them.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct DebugSwitches: u8 {
        const MULTI_LINKS = 1;
        const CLASSIC_LINKS = 2;
        const NO_RETURN_PROBES = 4;
        const NO_VMSTRUCTS = 8;
        const EMPTY_PROGRAMS = 16;
        const SYS_EXIT_HOOK = 32;
        const GATE_WHEN_BUSY = 64;
    }
}
