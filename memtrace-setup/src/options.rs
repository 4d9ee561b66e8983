//! The tracing options, which `memtraced` and `memtrace record` share.

use std::path::PathBuf;
use std::time::Duration;

use memtrace_profile::units::{parse_duration, parse_size};
use memtrace_tracer::{Budget, DebugSwitches, Declaration, GateUse, Policy, Sampling, Settings};
use nix::unistd::geteuid;

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Tracing")]
#[group(id = "tracing")]
pub struct TracingOptions {
    /// Which allocations to record: all while that is cheap, all always, or one in SIZE bytes
    #[arg(long, value_name = "auto|exact|SIZE", default_value = "auto", value_parser = sampling)]
    pub sample: Sampling,
    /// Sample inside the process, by patching its allocator: far cheaper [default for a command, and for a busy --pid]
    #[arg(long, overrides_with = "no_gate")]
    pub gate: bool,
    /// Never patch the process
    #[arg(long)]
    pub no_gate: bool,
    /// Turn on the heap profile of a Go program that has it off, until tracing ends
    #[arg(long)]
    pub go_heap_profile: bool,
    /// The most CPU time that tracing may add to a process [default: 25% for --pid, 5% for other selectors, none for a command]
    #[arg(long, value_name = "PERCENT|none")]
    pub max_overhead: Option<Budget>,
    /// The most live blocks to keep for one process
    #[arg(long, value_name = "N", default_value_t = 1_000_000, value_parser = clap::value_parser!(u32).range(100..=1 << 26))]
    pub max_blocks: u32,
    /// CPU samples for each second that a thread runs; 0 for none
    #[arg(long, value_name = "N", default_value_t = 19, value_parser = clap::value_parser!(u32).range(..=10_000))]
    pub cpu_hz: u32,
    /// Leave child processes alone
    #[arg(long)]
    pub no_children: bool,
    /// Look for separate debug files here too; may be repeated
    #[arg(long, value_name = "DIR", value_parser = directory)]
    pub debug_dir: Vec<PathBuf>,
    /// Keep the files from debuginfod here [default: in the daemon's data directory; for `record`, /var/cache/memtrace]
    #[arg(long, value_name = "DIR")]
    pub debug_cache: Option<PathBuf>,
    /// The most disk that the files from debuginfod may take
    #[arg(long, value_name = "SIZE", default_value = "4GiB", value_parser = parse_size)]
    pub debug_cache_size: u64,
    /// Also watch an allocator that memtrace does not know, like 'pool_alloc(_, size) pool_free(_, pointer)'; may be repeated
    #[arg(long, value_name = "FUNCTIONS")]
    pub allocator: Vec<Declaration>,
    /// Stop tracing after this long
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub duration: Option<Duration>,
}

impl TracingOptions {
    pub fn settings(&self) -> Settings {
        Settings {
            sampling: self.sample,
            may_patch: !self.no_gate,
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
        let gate = if self.gate { GateUse::Always } else { GateUse::WhenBusy };
        Policy { gate, ..self.policy(Budget::FOR_PID) }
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
        Err("no such directory. Name the one that holds the debug files".to_owned())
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
