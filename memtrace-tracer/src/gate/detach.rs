//! Takes out the patches of gates that no trace attends.

use std::collections::HashSet;
use std::ops::Range;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use memtrace_common::address::Address;

use super::installed::{Gate, peek_for_patches};
use crate::model::Pid;
use crate::target::borrow::Lender;
use crate::target::{Claim, Process, children_by_parent, ptrace_ban};

/// A process whose threads all wait in the wrong calls is given this long to run one of them.
pub(crate) const PATIENCE: Duration = Duration::from_millis(500);
/// However many processes keep it waiting, `detach` waits for none after this long.
const PATIENCE_IN_ALL: Duration = Duration::from_secs(3);
/// Borrowing a thread is mostly waiting, so this many processes are cleaned at once.
const THREADS: usize = 32;

/// A gate whose patches are in place, though no memtrace is there to take them out. For as long as
/// this is held, tracing the process leaves the gate in.
pub struct AbandonedGate {
    _claim: Claim,
}

impl AbandonedGate {
    pub fn of(process: &Process) -> Option<Self> {
        let is_abandoned =
            is_patched(process, &Address::EVERYWHERE).ok()? && Claim::sole(process).is_ok();
        Some(Self { _claim: is_abandoned.then(|| Claim::share(process))?.ok()? })
    }
}

fn gates_of(process: &Process, code: &Range<Address>) -> Result<Vec<Gate>> {
    let mut gates = Gate::all_in(process)?;
    gates.retain(|gate| gate.changes().iter().any(|address| code.contains(address)));
    Ok(gates)
}

/// Whether any gate's patches, or any table whose pointers lead to a gate, lie in `code`.
pub(crate) fn is_patched(process: &Process, code: &Range<Address>) -> Result<bool> {
    match ptrace_ban() {
        Some(_) => peek_for_patches(process, code),
        None => Ok(!gates_of(process, code)?.is_empty()),
    }
}

/// Removes the patches that lie in `code`. The caller must be the only memtrace on the process.
pub(crate) fn remove(process: &Process, code: &Range<Address>, until: Instant) -> Result<()> {
    let mut outcome = Ok(());
    // Each gate has its sampling turned off, even if an earlier one could not be removed.
    for mut gate in gates_of(process, code).context("it has a gate that cannot be taken out")? {
        ensure!(gate.attend(process)?, "another memtrace is tracing it through a gate");
        outcome = outcome.and(gate.remove(process, Lender::Seize { until }));
    }
    outcome.context("the gate's jumps stay in its allocator, with sampling turned off")
}

/// Removes all patches of a process that this memtrace does not trace. Returns whether there were any.
/// If another memtrace traces it, this fails with [`NotAlone`](crate::target::NotAlone).
pub(crate) fn remove_all(process: &Process, until: Instant) -> Result<bool> {
    if !is_patched(process, &Address::EVERYWHERE)? {
        return Ok(false);
    }
    let _claim = Claim::sole(process)?;
    remove(process, &Address::EVERYWHERE, until).map(|()| true)
}

/// Removes the gates in these processes and their descendants. `undo_more` undoes anything else, and says
/// whether there was any. Returns what came of it in each process where there was anything.
pub(crate) fn detach(
    mut pending: Vec<Process>,
    undo_more: fn(&Process) -> Result<bool>,
) -> Vec<(Pid, Result<()>)> {
    let (mut outcomes, mut seen) = (Vec::new(), HashSet::from([Pid::own()]));
    let deadline = Instant::now() + PATIENCE_IN_ALL;
    let until = || deadline.min(Instant::now() + PATIENCE);
    while !pending.is_empty() {
        seen.extend(pending.iter().map(Process::pid));
        let clean = |process: &Process| match undo_more(process)
            .and_then(|more| Ok(remove_all(process, until())? || more))
        {
            Ok(false) => None,
            Err(_) if process.is_gone() => None,
            outcome => Some((process.pid(), outcome.map(drop))),
        };
        thread::scope(|scope| {
            let shares = pending.chunks(pending.len().div_ceil(THREADS));
            let workers: Vec<_> = shares
                .map(|share| scope.spawn(|| share.iter().filter_map(clean).collect::<Vec<_>>()))
                .collect();
            outcomes
                .extend(workers.into_iter().flat_map(|worker| worker.join().unwrap_or_default()));
        });
        // The children are listed only now, since until its parent is clean any new child inherits
        // the patches.
        let tree = children_by_parent().unwrap_or_default();
        let children = pending.iter().filter_map(|parent| tree.get(&parent.pid())).flatten();
        pending = children
            .filter(|child| !seen.contains(child))
            .filter_map(|&child| Process::open(child).ok())
            .collect();
    }
    outcomes
}
