//! The options that say which processes to trace.

use std::path::PathBuf;

use memtrace_tracer::Pid;

use super::kubernetes::Pods;

#[derive(clap::Args)]
#[command(next_help_heading = "What to trace")]
#[group(id = "select")]
pub(crate) struct Options {
    /// This process and its descendants; may be repeated
    #[arg(long, value_name = "PID", value_delimiter = ',')]
    pub(crate) pid: Vec<Pid>,
    /// Every process whose name, or whose executable's, matches
    #[arg(long, value_name = "GLOB")]
    pub(super) name: Vec<String>,
    /// Every process in or below this cgroup: its directory, or its path as /proc shows it
    #[arg(long, value_name = "PATH")]
    pub(super) cgroup: Vec<PathBuf>,
    /// Every process
    #[arg(long)]
    pub(super) all: bool,
    /// Every process of this node's pods, labelled with its pod
    #[arg(long)]
    pub(super) kubernetes: bool,
    /// With --kubernetes, this node's name [default: the host's name]
    #[arg(long, value_name = "NAME")]
    pub(super) node_name: Option<String>,
    /// But no process of this name
    #[arg(long, value_name = "GLOB")]
    pub(super) exclude_name: Vec<String>,
    /// But none in or below this cgroup
    #[arg(long, value_name = "PATH")]
    pub(super) exclude_cgroup: Vec<PathBuf>,
    /// But none in this Kubernetes namespace
    #[arg(long, value_name = "NAME")]
    pub(super) exclude_namespace: Vec<String>,
    /// Trace a process only while it grows steadily, or is near its memory limit
    #[arg(long)]
    pub(crate) when_growing: bool,
}

impl Options {
    /// Whether processes are chosen by something other than their IDs.
    pub(crate) fn has_rules(&self) -> bool {
        self.all || self.kubernetes || !self.name.is_empty() || !self.cgroup.is_empty()
    }

    /// With `--kubernetes`, begins to follow this node's pods.
    pub(crate) fn watch_pods(&self) -> anyhow::Result<Option<Pods>> {
        self.kubernetes.then(|| Pods::watch(self.node_name.clone())).transpose()
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        if !self.has_rules() && self.pid.is_empty() {
            return Err(
                "say what to trace: --pid PID, --name GLOB, --cgroup PATH, --all or --kubernetes"
                    .to_owned(),
            );
        }
        Ok(())
    }
}
