//! Everything privileged: from a process to named ticks.
//!
//! `process` reads what `/proc` says of a target, and `inspect` what its files hold. `kernel`
//! attaches the probes, to the allocator or to a `gate` in front of it; `collect` gathers what they
//! saw, each tick; `runtime` names the frames of JIT code, and `symbolize` all others.

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!(
    "memtrace can trace only on x86-64 Linux. Elsewhere, build memtrace-cli alone, which reads recordings"
);

pub mod access;
mod clock;
mod collect;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod gate;
mod inspect;
mod kernel;
pub mod launch;
pub mod log;
mod options;
mod process;
mod range_map;
mod runtime;
mod symbolize;

pub use collect::{Examination, Remote, Tracer};
pub use gate::detach;
pub use kernel::News;
pub use options::{Budget, GateUse, Options, Policy, Sampling};
pub use process::{Cgroup, Pid, Process, Resident};

/// Gives back to the system what the allocator would otherwise keep after a passing need.
fn return_free_memory() {
    // SAFETY: it has no preconditions.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
}
