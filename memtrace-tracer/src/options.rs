//! The tracing options, which `memtraced` and `memtrace record` share.

use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use memtrace_common::sampling::MAX_INTERVAL;
use memtrace_profile::trace::Pod;
use memtrace_profile::units::{parse_duration, parse_size};

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Tracing")]
#[group(id = "tracing")]
pub struct Options {
    /// Which allocations to record: all while that is cheap, all always, or one in SIZE bytes
    #[arg(long, value_name = "auto|exact|SIZE", default_value = "auto")]
    pub sample: Sampling,
    /// Sample inside the process, by patching its allocator: far cheaper [default for a command]
    #[arg(long, overrides_with = "no_gate")]
    pub gate: bool,
    /// Never patch the process
    #[arg(long)]
    pub no_gate: bool,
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
    /// Stop tracing after this long
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub duration: Option<Duration>,
}

impl Options {
    /// For a process that is running already. `default_budget` holds unless the options give one.
    pub fn policy(&self, default_budget: Budget) -> Policy {
        Policy {
            budget: self.max_overhead.unwrap_or(default_budget),
            gate: if self.gate { GateUse::Always } else { GateUse::Never },
            is_selected: false,
            pod: None,
        }
    }

    pub(crate) fn allows_gate(&self) -> bool {
        !self.no_gate && self.sample != Sampling::Exact
    }
}

/// How one process is to be traced. Its children inherit that.
#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    pub budget: Budget,
    pub gate: GateUse,
    /// A rule chose it, and nobody asked for it by its ID. The rule is left to judge its children too, and
    /// what it becomes by exec.
    pub is_selected: bool,
    pub pod: Option<Pod>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GateUse {
    Never,
    /// In place of bursts.
    WhenBusy,
    Always,
}

fn directory(text: &str) -> Result<PathBuf, String> {
    let path = PathBuf::from(text);
    if path.is_dir() {
        Ok(path)
    } else {
        Err("no such directory. Name the one that holds the debug files".to_owned())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sampling {
    Auto,
    Exact,
    /// The mean number of bytes between samples.
    Every(u64),
}

impl FromStr for Sampling {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "auto" => Ok(Self::Auto),
            "exact" => Ok(Self::Exact),
            _ => {
                match parse_size(text) {
                    Ok(size @ 1..=MAX_INTERVAL) => Ok(Self::Every(size)),
                    _ => Err("expected auto, exact, or a size from 1 B to 4 GiB, such as 512KiB"
                        .to_owned()),
                }
            }
        }
    }
}

/// The share of a process's own CPU time that tracing may add. Infinite for no limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Budget(pub f64);

impl Budget {
    pub const NONE: Self = Self(f64::INFINITY);
    /// For a process that a user has named.
    pub const FOR_PID: Self = Self(0.25);
    pub const FOR_SELECTORS: Self = Self(0.05);
}

impl FromStr for Budget {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim_end_matches('%').trim().parse::<f64>() {
            Ok(percent) if percent > 0.0 => Ok(Self(percent / 100.0)),
            _ if text == "none" => Ok(Self::NONE),
            _ => Err("expected a percentage above zero, such as 25%, or none".to_owned()),
        }
    }
}

/// Whether `MEMTRACE_DEBUG` lists this switch. CONTRIBUTING.md describes them.
pub(crate) fn debug_switch(name: &str) -> bool {
    std::env::var("MEMTRACE_DEBUG")
        .is_ok_and(|switches| switches.split(',').any(|switch| switch == name))
}
