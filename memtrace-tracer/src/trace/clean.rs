//! Rids a process that is not traced of what tracing left in it, or in its parent.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use memtrace_binary::{HeapProfile, Outline};
use memtrace_profile::trace::TraceId;

use super::library::Library;
use super::links::{DirectProbes, Linker};
use crate::gate;
use crate::govern::Phase;
use crate::kernel::Kernel;
use crate::model::Pid;
use crate::runtime::ProfileRate;
use crate::target::{Claim, NotAlone, Process, open_regular};

/// Undoes what a killed memtrace has left in these processes and their descendants. Returns what came of it
/// in each one where there was anything.
pub fn detach(processes: Vec<Process>) -> Vec<(Pid, Result<()>)> {
    gate::detach(processes, turn_go_profile_off)
}

/// Returns whether a memtrace had turned the profile on.
fn turn_go_profile_off(process: &Process) -> Result<bool> {
    let find = || {
        let (path, file) = (process.executable().ok()?, open_regular(&process.path("exe")).ok()?);
        let outline = Outline::read(file.try_clone().ok()?, "", &[], false).ok()?;
        let profile = outline.go_version().and_then(|_| HeapProfile::in_file(file))?;
        let start = process.mappings().ok()?.into_iter().find(|it| it.path == path)?.range.start;
        Some(outline.bias(start).apply(profile.rate))
    };
    let Some(address) = find() else { return Ok(false) };
    let rate = ProfileRate::new(address, gate::open_memory(process)?);
    if !ProfileRate::is_ours(rate.get()?) {
        return Ok(false);
    }
    let _claim = Claim::sole(process)?;
    Ok(rate.restore()?)
}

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
        if may_have_gate
            && let Err(error) = gate::remove_all(&process, Instant::now() + gate::PATIENCE)
            // Another memtrace that traces the process takes the gate out at its own end.
            && !error.is::<NotAlone>()
        {
            return Err(error);
        }
        // When any probe comes off a file, the kernel's `register_for_each_vma` clears its breakpoint
        // from every process that no link is scoped to. So probes go on, and come off at once.
        for library in breakpoints {
            // Where there is a gate, it has taken the breakpoints' place.
            let Ok(_claim) = Claim::share(&process) else { break };
            if gate::is_patched(&process, &library.code())? {
                continue;
            }
            let slot = kernel.take_slot(TraceId(0), || {}).context("there is no free slot")?;
            DirectProbes::new(library, Phase::Record, Linker::new(kernel, &slot, &process))?;
        }
        Ok(())
    };
    let error = clean().err().filter(|_| !process.is_gone());
    error
        .inspect(|error| {
            tracing::warn!(
                "pid {pid} keeps its probes or its gate (the sampler that memtrace patched into \
                 it) for now, because removing them failed: {error:#}"
            )
        })
        .is_none()
}
