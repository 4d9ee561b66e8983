//! Gets a new scan of a heap: from the daemon, or where there is none, by scanning here.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use memtrace_api::Fresh;
use memtrace_profile::analysis::scan::Scan;
use memtrace_profile::query::ScanRequest;
use memtrace_profile::survey::{Series, heap};

use crate::origin::Origin;
use crate::progress::Progress;

/// The daemon will not scan for this client. Its stored scans may still be read.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Refusal(String);

pub(crate) fn scan(origin: &Origin, request: &ScanRequest) -> Result<Scan> {
    let progress = Progress::start("Scanning the heap");
    let show = |heap::Progress { step, share }| {
        progress.set_step(&format!("{step}, {:.0}%", 100.0 * share))
    };
    let here = || scan_here(request, origin.debug_dirs(), &show).map(|series| vec![series]);
    let series =
        match origin.daemon_if_any()?.map(|daemon| daemon.scan_heap(request, show)).transpose()? {
            Some(Fresh::Taken(series)) => series,
            Some(Fresh::Refused(reason)) => return Err(Refusal(reason).into()),
            Some(Fresh::Unknown) if !origin.is_local() => {
                return Err(anyhow!("the daemon is too old to scan a heap. Upgrade it"));
            }
            Some(Fresh::Unknown) | None => here()?,
        };
    Scan::among(series).pop().context("the daemon has stopped during the scan. Try again")
}

#[cfg(has_tracer)]
fn scan_here(
    request: &ScanRequest,
    debug_dirs: &[PathBuf],
    show: &dyn Fn(heap::Progress),
) -> Result<Series> {
    struct Alone<'a>(&'a [PathBuf]);

    impl memtrace_tracer::Acquaintance for Alone<'_> {
        fn debug_dirs(&self) -> &[PathBuf] {
            self.0
        }
    }

    // A scan leaves nothing to be undone, so a signal may simply end it.
    memtrace_tracer::scan_now(request, &Alone(debug_dirs), &|progress| {
        show(progress);
        std::ops::ControlFlow::Continue(())
    })
}

#[cfg(not(has_tracer))]
fn scan_here(_: &ScanRequest, _: &[PathBuf], _: &dyn Fn(heap::Progress)) -> Result<Series> {
    Err(anyhow!(
        "memtrace can scan a heap only on Linux, on x86-64 or arm64. Ask a daemon with --server, or read a recording with -i"
    ))
}
