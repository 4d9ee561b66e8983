//! Rids a process that is not traced of what tracing left in it, or in its parent.

use std::sync::Arc;

use anyhow::{Context, Result};
use memtrace_common::address::Address;
use memtrace_profile::trace::TraceId;

use super::library::Library;
use super::links::{DirectProbes, Linker};
use crate::gate;
use crate::govern::Phase;
use crate::kernel::Kernel;
use crate::model::Pid;
use crate::target::{Claim, Process};

/// Removes the patches of any gate if the process `may_have_gate`, and the breakpoints that it has
/// inherited in these libraries. Returns whether nothing is left.
pub(crate) fn clean(
    pid: Pid,
    may_have_gate: bool,
    breakpoints: &[Arc<Library>],
    kernel: &Kernel,
) -> bool {
    let Ok(process) = Process::open(pid) else { return true };
    let clean = || -> Result<()> {
        // A gate that another memtrace attends is that one's to remove.
        if may_have_gate && let Ok(_claim) = Claim::share(&process) {
            gate::remove_abandoned(&process, &Address::EVERYWHERE)?;
        }
        // When any probe comes off a file, the kernel's `register_for_each_vma` clears its breakpoint
        // from every process that no link is scoped to. So probes go on, and come off at once.
        for library in breakpoints {
            let slot = kernel.take_slot(TraceId(0), || {}).context("there is no free slot")?;
            DirectProbes::new(library, Phase::Record, Linker::new(kernel, &slot, &process))?;
        }
        Ok(())
    };
    let error = clean().err().filter(|_| !process.is_gone());
    error
        .inspect(|error| {
            tracing::warn!("pid {pid} keeps its probes or its gate for now: {error:#}")
        })
        .is_none()
}
