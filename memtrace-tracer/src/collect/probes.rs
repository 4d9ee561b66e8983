//! How each of a process's allocators is watched: through a gate, or by probes on its own code.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use memtrace_common::probe::{Argument, Role};

use super::code::{Code, Library};
use super::pacing::Phase;
use crate::gate::{self, Gate, Stopper};
use crate::inspect::Stamp;
use crate::kernel::{Kernel, Lease, LinkKind, Links, Site};
use crate::process::{Claim, Process};

/// What is to be done about an allocator that is not watched yet.
pub(super) enum Approach {
    Direct,
    Gate(Stopper),
    /// It will get a gate in a moment, when the process is held.
    Wait,
}

enum Attachment {
    Gated {
        gate: Gate,
        links: Links,
    },
    /// `starts` see blocks begin, and `ends` all else. The first to be declared is the first to go.
    Direct {
        starts: Option<Links>,
        ends: Option<Links>,
    },
}

/// The process whose probes are being changed.
pub(super) struct Target<'a> {
    pub(super) process: &'a Process,
    pub(super) lease: &'a Arc<Lease>,
    pub(super) kernel: &'a mut Kernel,
}

#[derive(Default)]
pub(super) struct Probes {
    /// By file and bias. Direct probes serve every mapping of a file, and a gate only its own.
    attached: HashMap<(Stamp, u64), (Rc<Library>, Attachment)>,
    /// Why a gate was refused, where that has not been passed on yet.
    pub(super) refusals: Vec<String>,
    claim: Option<Claim>,
}

impl Probes {
    /// Watches the allocators in `code`, and no others. Returns whether any is newly watched.
    pub(super) fn cover(
        &mut self,
        code: &Code,
        approach: &Approach,
        phase: Phase,
        target: &mut Target<'_>,
    ) -> Result<bool> {
        let allocators = code.libraries().filter(|library| library.file.is_some());
        let wanted: HashMap<_, &Rc<Library>> =
            allocators.map(|library| ((library.stamp, library.bias), library)).collect();
        // A file that is no longer mapped may be overwritten and mapped again, and probes left on it
        // would land in the wrong code. One that has been mapped again has lost its patches.
        self.attached.retain(|key, (known, attachment)| match (wanted.get(key), attachment) {
            (Some(library), Attachment::Gated { gate, .. }) => {
                Rc::ptr_eq(library, known) || gate.is_applied()
            }
            (library, _) => library.is_some(),
        });
        let count = self.attached.len();
        let claim = match &mut self.claim {
            Some(claim) => claim,
            none => none.insert(Claim::share(target.process)?),
        };
        for (key, library) in wanted {
            let twin = self.attached.iter().find(|(other, _)| other.0 == key.0);
            let twin_is_gated =
                twin.map(|(_, (_, attachment))| matches!(attachment, Attachment::Gated { .. }));
            if self.attached.contains_key(&key) || twin_is_gated == Some(false) {
                continue;
            }
            let gated = match approach {
                Approach::Wait => continue,
                Approach::Direct => None,
                Approach::Gate(stopper) => claim
                    .alone(|| install_gate(library, code, stopper, target))
                    .inspect_err(|error| {
                        self.refusals.push(format!(
                            "no gate for {}: {error:#}. Using direct probes",
                            library.module.name
                        ))
                    })
                    .ok(),
            };
            let attachment = match gated {
                Some(attachment) => attachment,
                None if twin_is_gated.is_some() => {
                    self.refusals.push(format!(
                        "a second copy of {} is not watched. Use --no-gate",
                        library.module.name
                    ));
                    continue;
                }
                None => {
                    // A breakpoint on a gate's jump would be restored to the file's byte, and break it.
                    gate::remove_abandoned(target.process, &library.range)?;
                    Attachment::direct(phase, library, target)?
                }
            };
            self.attached.insert(key, (Rc::clone(library), attachment));
        }
        Ok(self.attached.len() > count)
    }

    /// Puts on and takes off the direct probes as a phase needs.
    pub(super) fn enter(&mut self, phase: Phase, target: &mut Target<'_>) -> Result<()> {
        self.attached
            .values_mut()
            .try_for_each(|(library, attachment)| attachment.enter(phase, library, target))
    }

    /// Links all anew, scoped by the process's present thread. While both sets are on, each call is
    /// seen twice, and the programs count it once.
    pub(super) fn relink(&mut self, phase: Phase, target: &mut Target<'_>) -> Result<()> {
        for (library, attachment) in self.attached.values_mut() {
            match attachment {
                Attachment::Gated { gate, links } => {
                    *links = target.link(&gate.file, &Gate::sites())?
                }
                Attachment::Direct { .. } => {
                    *attachment = Attachment::direct(phase, library, target)?
                }
            }
        }
        Ok(())
    }

    /// A child inherits its parent's breakpoints, and pays for them. When any probe comes off a file,
    /// the kernel clears it from every process that no link is scoped to.
    pub(super) fn clear_from(&self, child: &mut Target<'_>) -> Result<()> {
        let mut direct = self
            .attached
            .values()
            .filter(|(_, attachment)| matches!(attachment, Attachment::Direct { .. }));
        direct.try_for_each(|(library, _)| {
            Attachment::direct(Phase::Continuous, library, child).map(drop)
        })
    }

    pub(super) fn gates(&self) -> impl Iterator<Item = &Gate> {
        self.attached.values().filter_map(|(_, attachment)| match attachment {
            Attachment::Gated { gate, .. } => Some(gate),
            Attachment::Direct { .. } => None,
        })
    }

    pub(super) fn are_all_gated(&self) -> bool {
        !self.attached.is_empty() && self.gates().count() == self.attached.len()
    }

    pub(super) fn describe(&self, target: &Target<'_>) -> String {
        match self.gates().count() {
            0 => target.link_kind().to_string(),
            _ if self.are_all_gated() => "the gate".to_owned(),
            _ => format!("the gate and {}", target.link_kind()),
        }
    }
}

fn install_gate(
    library: &Library,
    code: &Code,
    stopper: &Stopper,
    target: &mut Target<'_>,
) -> Result<Attachment> {
    let blueprint = library.module.plan.blueprint.as_ref().context("it has no allocator")?;
    let blueprint = blueprint.as_ref().map_err(|reason| anyhow!("{reason}"))?;
    let gate = gate::install(
        blueprint,
        (&library.range, library.bias),
        &code.slack(),
        target.process,
        stopper,
    )?;
    Ok(Attachment::Gated { links: target.link(&gate.file, &Gate::sites())?, gate })
}

impl Attachment {
    fn direct(phase: Phase, library: &Library, target: &mut Target<'_>) -> Result<Self> {
        let mut direct = Self::Direct { starts: None, ends: None };
        direct.enter(phase, library, target).map(|()| direct)
    }

    fn enter(&mut self, phase: Phase, library: &Library, target: &mut Target<'_>) -> Result<()> {
        let (Self::Direct { starts, ends }, Some(file)) = (self, &library.file) else {
            return Ok(());
        };
        // A shadow stack holds a second copy of the return address, which older kernels fail to change.
        let may_probe_returns = target.kernel.has_safe_return_probes
            && !target.process.thread.status()?.has_shadow_stack();
        let is_start = |site: &Site| {
            matches!(site.probe.role, Role::ALLOCATE_INTO | Role::DUPLICATE)
                || site.probe.role == Role::ALLOCATE && site.probe.pointer == Argument::ABSENT
        };
        let (start_sites, end_sites): (Vec<_>, Vec<_>) =
            library.module.plan.sites(may_probe_returns).into_iter().partition(is_start);
        for (links, sites, is_wanted) in
            [(ends, end_sites, phase != Phase::Rest), (starts, start_sites, phase.records())]
        {
            if !is_wanted {
                *links = None;
            } else if links.is_none() {
                *links = Some(
                    target
                        .link(file, &sites)
                        .with_context(|| format!("cannot probe {}", library.module.name))?,
                );
            }
        }
        Ok(())
    }
}

impl Target<'_> {
    /// The better links are scoped by a process's first thread, and need that to be alive.
    pub(super) fn link_kind(&self) -> LinkKind {
        if self.process.thread == self.process.pid() {
            self.kernel.link_kind
        } else {
            LinkKind::Classic
        }
    }

    fn link(&mut self, file: &std::fs::File, sites: &[Site]) -> Result<Links> {
        let kind = self.link_kind();
        self.kernel.uprobes.attach(kind, file, sites, self.process.thread, self.lease)
    }
}
