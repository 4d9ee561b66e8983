//! Whether the options want a process traced, and how.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use globset::GlobSet;
use memtrace_profile::query::globs;
use memtrace_tracer::{Budget, Cgroup, GateUse, Policy, Process};

use super::cgroups::Subtree;
use super::kubernetes::{Container, Pods};
use super::options::Options;

pub(crate) struct Rules {
    options: Options,
    names: GlobSet,
    excluded_names: GlobSet,
    cgroups: Vec<Subtree>,
    excluded_cgroups: Vec<Subtree>,
    pub(super) pods: Option<Pods>,
    takes_children: bool,
    for_pid: Policy,
    for_others: Policy,
}

/// What a process is known by.
pub(super) struct Identity {
    /// The name of the process, and the file name of its executable.
    names: [String; 2],
    pub(super) cgroup: Cgroup,
    /// The process's container as Kubernetes last described it. A process may outlive its pod's record.
    container: Option<Container>,
}

/// What the rules say about tracing one process.
#[derive(Clone, PartialEq)]
pub(super) enum Verdict {
    Never,
    /// The process is in a pod whose annotations have not arrived yet.
    Unsure,
    WhenGrowing(Policy),
    Always(Policy),
}

impl Identity {
    pub(super) fn of(process: &Process) -> Self {
        let program = process.executable().unwrap_or_default();
        let program = program.file_name().unwrap_or_default().to_string_lossy().into_owned();
        Self {
            names: [process.name().unwrap_or_default(), program],
            cgroup: Cgroup::of(process),
            container: None,
        }
    }

    fn is_in_pod(&self) -> bool {
        // From inside a pod the path is relative, and may not say `kubepods`.
        let is_pods = |part: &str| part.starts_with("pod") || part.contains("-pod");
        self.cgroup.container().is_some()
            && self.cgroup.paths().any(|(_, path)| path.split('/').any(is_pods))
    }
}

impl Rules {
    pub(crate) fn new(
        options: Options,
        pods: Option<Pods>,
        tracing: &memtrace_setup::TracingOptions,
    ) -> Result<Self> {
        // Any mount of the host may have a name that is not UTF-8.
        let mounts = String::from_utf8_lossy_owned(fs::read("/proc/self/mountinfo")?);
        let subtrees = |paths: &[PathBuf]| {
            for missing in paths.iter().filter(|path| path.starts_with("/sys") && !path.is_dir()) {
                tracing::warn!(
                    "there is no cgroup {} yet. If that is unexpected, check the path: \
                     /proc/PID/cgroup shows a process's cgroup",
                    missing.display()
                );
            }
            let real = |path: &PathBuf| {
                Path::canonicalize(path)
                    .ok()
                    .filter(|_| path.starts_with("/sys"))
                    .unwrap_or(path.clone())
            };
            paths.iter().map(|path| Subtree::new(&real(path), &mounts)).collect()
        };
        // Two daemons that traced each other would feed on each other's work.
        let excluded =
            [&options.exclude_name[..], &["memtraced".to_owned(), "memtrace".to_owned()]].concat();
        Ok(Self {
            names: globs("--name", &options.name)?,
            excluded_names: globs("--exclude-name", &excluded)?,
            cgroups: subtrees(&options.cgroup),
            excluded_cgroups: subtrees(&options.exclude_cgroup),
            pods,
            takes_children: !tracing.no_children && options.when_growing && !options.pid.is_empty(),
            for_pid: Policy { is_selected: true, ..tracing.pid_policy() },
            for_others: Policy { is_selected: true, ..tracing.policy(Budget::FOR_SELECTORS) },
            options,
        })
    }

    /// Whether the descendants of `--pid` are watched for growth as it is.
    pub(super) fn takes_children(&self) -> bool {
        self.takes_children
    }

    pub(super) fn has_only_pids(&self) -> bool {
        !self.options.has_rules()
    }

    /// Judges one process. `is_named` says that `--pid` named it, and `may_wait` that there is still
    /// time for its pod to become known.
    pub(super) fn verdict(
        &self,
        identity: &mut Identity,
        is_named: bool,
        may_wait: bool,
    ) -> Verdict {
        let known = self
            .pods
            .as_ref()
            .zip(identity.cgroup.container())
            .and_then(|(pods, id)| pods.container(id));
        identity.container = known.or(identity.container.take());
        let has_name = |names: &GlobSet| identity.names.iter().any(|name| names.is_match(name));
        let is_in = |subtrees: &[Subtree]| {
            identity.cgroup.paths().any(|place| subtrees.iter().any(|subtree| subtree.holds(place)))
        };
        let container = identity.container.clone();
        // A pod's sandbox is in no status, and holds nothing.
        let is_pods = self.pods.is_some()
            && (container.is_some() || identity.is_in_pod() && identity.names[0] != "pause");
        let is_matched =
            self.options.all || is_pods || has_name(&self.names) || is_in(&self.cgroups);
        if !is_named
            && (!is_matched || has_name(&self.excluded_names) || is_in(&self.excluded_cgroups))
        {
            return Verdict::Never;
        }
        if is_pods && container.is_none() && may_wait {
            return Verdict::Unsure;
        }
        let mut policy = if is_named { &self.for_pid } else { &self.for_others }.clone();
        let Container { pod, trace, gate } = container.clone().unwrap_or_default();
        let is_excluded =
            container.is_some() && self.options.exclude_namespace.contains(&pod.namespace);
        // A pod that is not known may have forbidden the gate.
        let has_gate =
            gate.unwrap_or(policy.gate != GateUse::Never && (container.is_some() || !is_pods));
        policy.pod = container.map(|_| pod);
        policy.gate = match has_gate {
            false => GateUse::Never,
            true if self.options.when_growing && trace != Some(true) => GateUse::WhenBusy,
            true if gate.is_none() => policy.gate,
            true => GateUse::Always,
        };
        match trace {
            _ if is_excluded && !is_named => Verdict::Never,
            Some(false) if !is_named => Verdict::Never,
            None if self.options.when_growing => Verdict::WhenGrowing(policy),
            _ => Verdict::Always(policy),
        }
    }
}
