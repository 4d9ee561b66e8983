//! Everything privileged: from a process to named ticks.
//!
//! A pure core decides, and a thin edge acts. `family` decides which processes are traced, and
//! `govern` what a trace may cost. The `engine` drains the `kernel`'s events, and lets each `trace`
//! handle its own on a worker. A trace reads its `target`, loads its `modules`, may install a `gate`,
//! and asks a `runtime` for the frames of JIT code. `naming` gives all other frames their names. A `survey`
//! reads from outside where all of a process's memory is, whether or not it is traced.
//!
//! A module imports only those that are listed before it in docs/architecture.md.

mod engine;
mod family;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod gate;
mod govern;
pub mod https;
mod kernel;
mod model;
mod modules;
mod naming;
mod runtime;
mod survey;
mod target;
mod trace;

pub use engine::{Attention, Examination, Freshness, Tracer, TracerHandle};
pub use gate::AbandonedGate;
pub use kernel::ProcessEvents;
pub use memtrace_binary::Declaration;
pub use memtrace_common::ledger::StackHash;
pub use model::{
    AttachError, Budget, DebugSwitches, GateUse, NamedTick, Pid, Policy, ReleaseScope, Sampling,
    Settings,
};
pub use naming::return_free_memory;
pub use survey::{
    Acquaintance, Sample, ScanFailure, Surveyor, Traced, Watch, scan_now, survey_now,
};
pub use target::arch::PATCHES_UNASKED;
pub use target::{
    Cgroup, Command, Footprint, Launched, OnExit, Process, all_processes, descendants, ptrace_ban,
    unescape_mount,
};
pub use trace::detach;
