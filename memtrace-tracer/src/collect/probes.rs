//! The probes on one process's allocators.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result};

use super::code::Library;
use crate::inspect::Stamp;
use crate::kernel::{Kernel, Lease, LinkKind, Links};
use crate::process::{Pid, Process};

#[derive(Default)]
pub(super) struct Probes {
    attached: HashMap<Stamp, (Rc<Library>, Links)>,
}

/// The better links are scoped by a process's first thread, and need that to be alive.
pub(super) fn link_kind(process: &Process, kernel: &Kernel) -> LinkKind {
    if process.thread == process.pid() { kernel.link_kind } else { LinkKind::Classic }
}

impl Probes {
    /// Probes the allocators among `libraries`, and no others. A file that is no longer mapped may
    /// be overwritten and mapped again, and probes left on it would land in the wrong code.
    pub(super) fn cover<'a>(
        &mut self,
        libraries: impl Iterator<Item = &'a Rc<Library>>,
        process: &Process,
        lease: &Arc<Lease>,
        kernel: &mut Kernel,
    ) -> Result<()> {
        let wanted: HashMap<Stamp, &Rc<Library>> =
            libraries.map(|library| (library.stamp, library)).collect();
        self.attached.retain(|stamp, _| wanted.contains_key(stamp));
        for (stamp, library) in wanted {
            if !self.attached.contains_key(&stamp)
                && let Some(links) = attach(library, process, lease, kernel)?
            {
                self.attached.insert(stamp, (Rc::clone(library), links));
            }
        }
        Ok(())
    }

    /// A child inherits its parent's breakpoints, and pays for each. When any probe comes off a
    /// file, the kernel clears it from every process that no link is scoped to.
    pub(super) fn clear_from(&self, child: Pid, kernel: &mut Kernel) -> Result<()> {
        let (child, idle) = (Process::open(child)?, kernel.slots.lease()?);
        self.attached
            .values()
            .try_for_each(|(library, _)| attach(library, &child, &idle, kernel).map(drop))
    }
}

fn attach(
    library: &Library,
    process: &Process,
    lease: &Arc<Lease>,
    kernel: &mut Kernel,
) -> Result<Option<Links>> {
    let Some(file) = &library.file else {
        return Ok(None);
    };
    // A shadow stack holds a second copy of the return address, which older kernels fail to change.
    let has_shadow_stack =
        process.thread.status()?.text("x86_Thread_features").is_some_and(|on| on.contains("shstk"));
    let sites = library.module.plan.sites(kernel.has_safe_return_probes && !has_shadow_stack);
    let links =
        kernel.uprobes.attach(link_kind(process, kernel), file, &sites, process.thread, lease);
    links.map(Some).with_context(|| format!("cannot probe {}", library.module.name))
}
