//! The tracing options, which `memtraced` and `memtrace record` share.

use std::path::PathBuf;
use std::time::Duration;

use memtrace_profile::units::{parse_duration, parse_size};
use memtrace_tracer::{
    Budget, DebugSwitches, Declaration, GateUse, PATCHES_UNASKED, Policy, Sampling, Settings,
};
use nix::unistd::geteuid;

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Tracing")]
#[group(id = "tracing")]
pub struct TracingOptions {
    /// Record every allocation, or only a sample of them
    ///
    /// `auto` records every allocation at first, and samples once that becomes expensive. `exact`
    /// always records every allocation. A size, such as 512KiB, records on average one allocation
    /// for each SIZE bytes allocated. Reports scale the samples up, and say when a figure is an
    /// estimate.
    #[arg(long, value_name = "auto|exact|SIZE", default_value = "auto", value_parser = sampling)]
    pub sample: Sampling,
    /// Patch a small sampler into the process's allocator, which makes tracing far cheaper
    ///
    /// With direct probes (uprobes), every malloc and free traps into the kernel, which is too slow
    /// for a process that allocates heavily. With this sampler, called the gate, only sampled calls
    /// trap. The patch is removed when tracing ends.
    ///
    /// Without this option, a command that `memtrace record` starts gets the gate from its start,
    /// and on x86-64 a process chosen with --pid gets it once it is too busy for direct probes.
    /// `--sample exact` uses the gate only with this option.
    #[arg(long, overrides_with = "no_gate")]
    pub gate: bool,
    /// Never patch the process's allocator; use only direct probes (uprobes)
    ///
    /// If direct probes slow a process by more than --max-overhead, it is traced in bursts: short
    /// periods with pauses between them. Its reports are then incomplete.
    #[arg(long)]
    pub no_gate: bool,
    /// Turn on a Go program's heap profile if it is off, until tracing ends
    ///
    /// memtrace reads Go's heap from the runtime's own profile, which is off in a program that has
    /// no code to read it. This option writes one variable in the process, runtime.MemProfileRate,
    /// and restores it afterwards.
    #[arg(long)]
    pub go_heap_profile: bool,
    /// The most that tracing may slow a process, such as 10% [default: 25% for --pid, 5% for
    /// processes chosen in other ways, none for a command that `memtrace record` starts]
    ///
    /// This limit is called the budget. It is the CPU time that tracing adds, as a share of the
    /// process's own. To stay within it, memtrace samples less often, switches to the gate where
    /// that is allowed (see --gate), or traces only in short bursts. `none` removes the limit.
    #[arg(long, value_name = "PERCENT|none")]
    pub max_overhead: Option<Budget>,
    /// The most allocations, not yet freed, to track for one process
    ///
    /// Each takes about 128 bytes of kernel memory. `--sample auto` samples less often to stay
    /// under this limit. Allocations beyond it are not recorded, and reports count them as lost.
    #[arg(long, value_name = "N", default_value_t = 1_000_000, value_parser = clap::value_parser!(u32).range(100..=1 << 26))]
    pub max_blocks: u32,
    /// How many CPU profile samples to take per second that a thread runs; 0 turns them off
    #[arg(long, value_name = "N", default_value_t = 19, value_parser = clap::value_parser!(u32).range(..=10_000))]
    pub cpu_hz: u32,
    /// Do not trace the children of a traced process
    #[arg(long)]
    pub no_children: bool,
    /// Also look in this directory for separate debug files, which name the functions of stripped
    /// binaries; may be repeated
    #[arg(long, value_name = "DIR", value_parser = directory)]
    pub debug_dir: Vec<PathBuf>,
    /// Where to cache debug files downloaded from the servers in DEBUGINFOD_URLS [default: in the
    /// daemon's data directory; for `record`, /var/cache/memtrace]
    #[arg(long, value_name = "DIR")]
    pub debug_cache: Option<PathBuf>,
    /// The most disk space that downloaded debug files may take
    #[arg(long, value_name = "SIZE", default_value = "4GiB", value_parser = parse_size)]
    pub debug_cache_size: u64,
    /// Also trace a custom allocator, given as a list of its functions; may be repeated
    ///
    /// For example: --allocator 'pool_alloc(_, size) pool_free(_, pointer)'
    ///
    /// In each function's arguments, `size` marks the number of bytes to allocate, `pointer` marks
    /// the block to free or resize, and `_` stands for any other argument.
    #[arg(long, value_name = "FUNCTIONS")]
    pub allocator: Vec<Declaration>,
    /// Stop tracing after this long, such as 30s, 5m or 1h30m
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub duration: Option<Duration>,
}

impl TracingOptions {
    pub fn settings(&self) -> Settings {
        Settings {
            sampling: self.sample,
            may_patch: !self.no_gate && (self.gate || self.sample != Sampling::Exact),
            turns_go_profile_on: self.go_heap_profile,
            max_blocks: self.max_blocks,
            cpu_hz: self.cpu_hz,
            follows_children: !self.no_children,
            debug_dirs: self.debug_dir.clone(),
            debug_cache: self.debug_cache.clone().unwrap_or_else(default_debug_cache),
            debug_cache_bytes: self.debug_cache_size,
            declarations: self.allocator.clone(),
            duration: self.duration,
            debug: debug_switches(),
        }
    }

    /// The policy for a process that is running already, and is patched only if the options ask for that.
    /// `default_budget` holds unless the options give one.
    pub fn policy(&self, default_budget: Budget) -> Policy {
        Policy {
            budget: self.max_overhead.unwrap_or(default_budget),
            gate: if self.gate { GateUse::Always } else { GateUse::Never },
            is_selected: false,
            pod: None,
        }
    }

    /// The policy for a process that the user has named with `--pid`.
    pub fn pid_policy(&self) -> Policy {
        let policy = self.policy(Budget::FOR_PID);
        let may_patch = PATCHES_UNASKED || debug_switches().contains(DebugSwitches::GATE_WHEN_BUSY);
        if may_patch && !self.gate { Policy { gate: GateUse::WhenBusy, ..policy } } else { policy }
    }

    /// The policy for a command that memtrace starts.
    pub fn launch_policy(&self) -> Policy {
        Policy { gate: GateUse::Always, ..self.policy(Budget::NONE) }
    }
}

/// Under sudo, `HOME` may be the user's, where root should neither leave files nor trust any.
fn default_debug_cache() -> PathBuf {
    match std::env::home_dir().filter(|_| !geteuid().is_root()) {
        Some(home) => home.join(".cache/memtrace"),
        None => PathBuf::from("/var/cache/memtrace"),
    }
}

fn directory(text: &str) -> Result<PathBuf, String> {
    let path = PathBuf::from(text);
    if path.is_dir() {
        Ok(path)
    } else {
        Err("no such directory. Give the directory that holds the debug files".to_owned())
    }
}

fn sampling(text: &str) -> Result<Sampling, &'static str> {
    match (text, parse_size(text)) {
        ("auto", _) => Ok(Sampling::Auto),
        ("exact", _) => Ok(Sampling::Exact),
        (_, Ok(size @ 1..=Sampling::MAX_INTERVAL)) => Ok(Sampling::Every(size)),
        _ => Err("expected auto, exact, or a size from 1 B to 4 GiB, such as 512KiB"),
    }
}

/// The switches that `MEMTRACE_DEBUG` lists. CONTRIBUTING.md describes them.
fn debug_switches() -> DebugSwitches {
    let listed = std::env::var("MEMTRACE_DEBUG").unwrap_or_default();
    let names = listed.split(',').map(|name| name.to_uppercase().replace('-', "_"));
    names.filter_map(|name| DebugSwitches::from_name(&name)).collect()
}
