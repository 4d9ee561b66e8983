//! Picks traces by their process, container or pod.

use std::path::Path;

use globset::{Glob, GlobSet, GlobSetBuilder};

use crate::trace::{Trace, TraceId};
use crate::{Error, Result};

/// Which traces are of interest. A trace must match one value of each list that is not empty.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Filter {
    pub pids: Vec<u32>,
    /// Globs, for the process's name or its executable's.
    pub names: Vec<String>,
    /// Prefixes of container IDs, or the names that pods give their containers.
    pub containers: Vec<String>,
    /// Globs, for the pod's name.
    pub pods: Vec<String>,
    pub namespaces: Vec<String>,
    pub trace: Option<TraceId>,
}

impl Filter {
    /// Compiles the filter into a test of one trace. This fails if a glob is malformed.
    pub fn matcher(&self) -> Result<impl Fn(&Trace) -> bool + use<>> {
        let (names, pods) = (globs("--name", &self.names)?, globs("--pod", &self.pods)?);
        let Self { pids, containers, namespaces, trace: id, .. } = self.clone();
        Ok(move |trace: &Trace| {
            let program = Path::new(&trace.executable).file_name().unwrap_or_default();
            let pod = trace.pod.as_ref();
            let is_in = |wanted: &String| {
                trace.container.as_ref().is_some_and(|id| id.starts_with(wanted))
                    || pod.is_some_and(|pod| pod.container == *wanted)
            };
            id.is_none_or(|id| id == trace.id)
                && (pids.is_empty() || pids.contains(&trace.pid))
                && (names.is_empty() || names.is_match(&trace.name) || names.is_match(program))
                && (containers.is_empty() || containers.iter().any(is_in))
                && (pods.is_empty() || pod.is_some_and(|pod| pods.is_match(&pod.name)))
                && (namespaces.is_empty()
                    || pod.is_some_and(|pod| namespaces.contains(&pod.namespace)))
        })
    }
}

/// Compiles `patterns` into one set. An error names `option`, the flag that they were given with.
pub fn globs(option: &str, patterns: &[String]) -> Result<GlobSet> {
    let invalid = |error| Error::Invalid(format!("{option}: {error}"));
    let mut set = GlobSetBuilder::new();
    for pattern in patterns {
        set.add(Glob::new(pattern).map_err(invalid)?);
    }
    set.build().map_err(invalid)
}
