//! Takes out the patches of gates that no trace attends.

use std::collections::HashSet;
use std::ops::Range;

use anyhow::Result;
use memtrace_common::address::Address;

use super::installed::Gate;
use crate::model::Pid;
use crate::target::{Process, children_by_parent};

/// Removes the patches that lie in `code` and that nobody attends. Returns whether there were any.
pub(crate) fn remove_abandoned(process: &Process, code: &Range<Address>) -> Result<bool> {
    let mut any = false;
    for gate in Gate::all_in(process)? {
        if gate.applied().iter().any(|patch| code.contains(&patch.address)) {
            gate.claim(process)?;
            any |= gate.remove(process)?;
        }
    }
    Ok(any)
}

/// Removes what a memtrace that was killed left in these processes and their descendants. Returns what came
/// of it in each one where there was anything.
pub fn detach(mut pending: Vec<Process>) -> Vec<(Pid, Result<()>)> {
    let (mut outcomes, mut seen) = (Vec::new(), HashSet::from([Pid::own()]));
    while !pending.is_empty() {
        seen.extend(pending.iter().map(Process::pid));
        for process in &pending {
            match remove_abandoned(process, &Address::EVERYWHERE) {
                Ok(false) => {}
                Err(_) if process.is_gone() => {}
                outcome => outcomes.push((process.pid(), outcome.map(drop))),
            }
        }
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
