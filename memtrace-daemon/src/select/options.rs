//! The options that say which processes to trace.

use std::path::PathBuf;

use memtrace_tracer::Pid;

use super::kubernetes::Pods;

#[derive(clap::Args)]
#[command(next_help_heading = "What to trace")]
#[group(id = "select")]
pub(crate) struct Options {
    /// Trace this process and its descendants; may be repeated
    ///
    /// If you choose processes only with --pid, memtraced exits when the last of them has ended.
    #[arg(long, value_name = "PID", value_delimiter = ',')]
    pub(crate) pid: Vec<Pid>,
    /// Trace every process whose name or executable name matches, such as 'redis*'; may be repeated
    #[arg(long, value_name = "GLOB")]
    pub(super) name: Vec<String>,
    /// Trace every process in or below this cgroup; may be repeated
    ///
    /// Give its directory, such as /sys/fs/cgroup/system.slice/nginx.service, or its path as
    /// /proc/PID/cgroup shows it, such as /system.slice/nginx.service.
    #[arg(long, value_name = "PATH")]
    pub(super) cgroup: Vec<PathBuf>,
    /// Trace every process on this host
    #[arg(long)]
    pub(super) all: bool,
    /// Trace every process in this Kubernetes node's pods, and label each with its pod
    #[arg(long)]
    pub(super) kubernetes: bool,
    /// This node's name in the cluster, for --kubernetes [default: the hostname]
    #[arg(long, value_name = "NAME")]
    pub(super) node_name: Option<String>,
    /// Skip processes whose name matches, unless chosen with --pid; may be repeated
    #[arg(long, value_name = "GLOB")]
    pub(super) exclude_name: Vec<String>,
    /// Skip processes in or below this cgroup, unless chosen with --pid; may be repeated
    #[arg(long, value_name = "PATH")]
    pub(super) exclude_cgroup: Vec<PathBuf>,
    /// Skip processes in this Kubernetes namespace, unless chosen with --pid; may be repeated
    #[arg(long, value_name = "NAME")]
    pub(super) exclude_namespace: Vec<String>,
    /// Trace a chosen process only while its memory grows steadily or is near its limit
    ///
    /// Until then, memtraced only reads the process's memory usage every three seconds. The trace
    /// covers only what is allocated after it starts, so a process that goes from steady to its
    /// limit in under ten seconds is missed.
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
