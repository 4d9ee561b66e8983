//! Gets one trace its gates: new ones, or those that the process has already.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};
use memtrace_common::address::Address;

use super::code_map::CodeMap;
use super::library::Library;
use super::links::Linker;
use crate::gate::{self, Edit, Gate, PATIENCE, Placement, Plan};
use crate::govern::GateWish;
use crate::kernel::Links;
use crate::model::{GateUse, Notice};
use crate::target::arch::BREAKPOINT;
use crate::target::borrow::{Lender, NoThread};
use crate::target::{Claim, Hold, Process};

/// A gate, and the links through which it reports.
pub(super) struct Gated {
    pub(super) gate: Gate,
    pub(super) links: Links,
}

/// One allocator of a process, and the means to link probes to it.
#[derive(Clone, Copy)]
pub(super) struct Allocator<'a> {
    pub(super) library: &'a Library,
    pub(super) code: &'a CodeMap,
    pub(super) process: &'a Process,
    pub(super) linker: Linker<'a>,
    /// Without this, the allocator is the one whose code is patched as the library's own plan says.
    pub(super) plan: Option<Plan<'a>>,
}

impl<'a> Allocator<'a> {
    /// Those of the `breakpoints` that are in place come out as the gate goes in.
    fn placement(self, mut breakpoints: Vec<Edit>) -> Result<Placement<'a>> {
        let Self { library, code, process, .. } = self;
        let patches = || library.binary().plan().gate().map(|it| Plan::Patches(it, library.bias()));
        let (plan, memory) = (self.plan.map_or_else(patches, Ok)?, gate::open_memory(process)?);
        breakpoints.retain(|edit| gate::holds(&memory, edit.address, &BREAKPOINT));
        let unused_text = code.libraries().flat_map(|other| other.unused_text()).collect();
        Ok(Placement { process, plan, code: library.code(), unused_text, breakpoints })
    }

    /// The addresses at which a gate changes the process.
    fn extent(self) -> Range<Address> {
        match self.plan {
            Some(Plan::Tables { tables: [a, b], .. }) => {
                a.address.min(b.address)..a.address.max(b.address) + 1
            }
            Some(Plan::Patches(..)) | None => self.library.code(),
        }
    }

    /// The other mappings of the same file.
    fn twins(self) -> impl Iterator<Item = &'a Arc<Library>> {
        let (stamp, bias) = (self.library.stamp(), self.library.bias());
        self.code.allocators().filter(move |other| other.stamp() == stamp && other.bias() != bias)
    }

    pub(super) fn has_patched_twin(self) -> Result<bool> {
        self.twins()
            .try_fold(false, |any, twin| Ok(any || gate::is_patched(self.process, &twin.code())?))
    }

    /// Direct probes serve every mapping of a file, and a gate only its own.
    fn ensure_single(self) -> Result<()> {
        ensure!(self.twins().next().is_none(), "it has loaded that file twice");
        Ok(())
    }
}

pub(super) struct Gating {
    usage: GateUse,
    /// A launched process is under our ptrace, and can be given a gate only while it is held.
    is_launched: bool,
    /// Whether the last gate was refused only because no thread could be borrowed.
    awaits_thread: bool,
    /// The memory of the gates, which is not the program's.
    ranges: Vec<Range<Address>>,
    claim: Claim,
}

fn seize() -> Lender<'static> {
    Lender::Seize { until: Instant::now() + PATIENCE }
}

impl Gating {
    pub(super) fn new(usage: GateUse, is_launched: bool, process: &Process) -> Result<Self> {
        let claim = Claim::share(process)?;
        Ok(Self { usage, is_launched, awaits_thread: false, ranges: Vec::new(), claim })
    }

    /// Lets any other memtrace have the process.
    pub(super) fn release(&mut self) {
        self.claim.release();
    }

    pub(super) fn is_launched(&self) -> bool {
        self.is_launched
    }

    pub(super) fn usage(&self) -> GateUse {
        self.usage
    }

    pub(super) fn set_usage(&mut self, usage: GateUse) {
        self.usage = usage;
    }

    /// Whether each new allocator is to get its gate while the thread that mapped it is held.
    pub(super) fn needs_holds(&self) -> bool {
        self.usage == GateUse::Always && self.is_launched
    }

    pub(super) fn wish(&self) -> GateWish {
        match self.usage {
            _ if self.is_launched => GateWish::Never,
            GateUse::Never => GateWish::Never,
            GateUse::Always if self.awaits_thread => GateWish::WhenActive,
            GateUse::Always | GateUse::WhenBusy => GateWish::WhenBusy,
        }
    }

    /// Whether a gate was asked for, and so needs no explaining.
    pub(super) fn is_asked_for(&self) -> bool {
        self.usage == GateUse::Always
    }

    pub(super) fn is_in_gate(&self, address: Address) -> bool {
        self.ranges.iter().any(|range| range.contains(&address))
    }

    /// The gate of an allocator that is not watched yet. With `None`, its code has no patch, and is free for
    /// direct probes.
    pub(super) fn first_gate(
        &mut self,
        allocator: Allocator<'_>,
        hold: Option<&Hold>,
        notices: &mut Vec<Notice>,
    ) -> Result<Option<Gated>> {
        // A breakpoint on a gate's jump would be restored to the file's byte, and break the jump.
        let existing = self.existing(allocator, notices)?;
        if existing.is_some() || self.usage != GateUse::Always || self.is_launched && hold.is_none()
        {
            return Ok(existing);
        }
        Ok(self
            .add(allocator, hold)
            .inspect_err(|error| notices.push(refusal(allocator.library, error)))
            .ok())
    }

    /// Takes over the gate that an allocator has already. With `None`, it has none, or none any more.
    pub(super) fn existing(
        &mut self,
        allocator: Allocator<'_>,
        notices: &mut Vec<Notice>,
    ) -> Result<Option<Gated>> {
        let (process, extent) = (allocator.process, allocator.extent());
        if !gate::is_patched(process, &extent)? {
            return Ok(None);
        }
        let found = allocator.placement(Vec::new()).and_then(|placement| placement.find());
        let mut remove = || {
            self.claim.alone(false, || gate::remove(process, &extent, Instant::now() + PATIENCE))
        };
        let (gate, kept_for) = match found.ok().flatten() {
            Some(gate) if self.usage != GateUse::Never => (gate, None),
            Some(gate) => match remove() {
                Ok(()) => return Ok(None),
                Err(error) => (gate, Some(error.root_cause().to_string())),
            },
            // These are some of a gate's patches, or those of another version of memtrace.
            None => return remove().map(|()| None),
        };
        self.take_over(gate, allocator, kept_for, notices).map(Some)
    }

    /// Puts a gate in front of an allocator that has no probes. A launched process must be under a `hold`.
    pub(super) fn add(&mut self, allocator: Allocator<'_>, hold: Option<&Hold>) -> Result<Gated> {
        let lender = hold.filter(|_| self.is_launched).map_or(seize(), Lender::Held);
        self.install(allocator, Vec::new(), lender, |_| Ok(()))
    }

    /// `kept_for` says why a gate that is not wanted could not be removed.
    fn take_over(
        &mut self,
        mut gate: Gate,
        allocator: Allocator<'_>,
        kept_for: Option<String>,
        notices: &mut Vec<Notice>,
    ) -> Result<Gated> {
        if gate.attend(allocator.process)? {
            // Its last owner may have been killed, or have been forked, in the midst of a move.
            gate.adopt(&[])?;
            notices.extend(kept_for.map(|cause| Notice::GateKept { cause }));
            // If another memtrace is listening already, it may go on.
            let _ = self.claim.alone(self.usage == GateUse::Always, || Ok(()));
        } else {
            notices.push(Notice::GateShared);
        }
        self.ranges.push(gate.range());
        Ok(Gated { links: allocator.linker.link_gate(&gate)?, gate })
    }

    /// Puts a gate in place of direct probes, whose `breakpoints` come out in the same step. The gate
    /// reports every free until it has been told which blocks to adopt. `steer` sets its sampling.
    pub(super) fn replace(
        &mut self,
        allocator: Allocator<'_>,
        breakpoints: Vec<Edit>,
        steer: impl FnOnce(&Gate) -> std::io::Result<()>,
    ) -> Result<Gated> {
        allocator.ensure_single()?;
        self.install(allocator, breakpoints, seize(), |gate| steer(gate).and(gate.begin_adoption()))
    }

    /// Fails as [`Self::replace`] would, and changes nothing.
    pub(super) fn check(&mut self, allocator: Allocator<'_>, breakpoints: Vec<Edit>) -> Result<()> {
        allocator.ensure_single()?;
        self.claim.alone(false, || allocator.placement(breakpoints)?.check(seize()))
    }

    fn install(
        &mut self,
        allocator: Allocator<'_>,
        breakpoints: Vec<Edit>,
        lender: Lender<'_>,
        prepare: impl FnOnce(&Gate) -> std::io::Result<()>,
    ) -> Result<Gated> {
        // Only a gate that was asked for shuts out other memtraces, as its user expects.
        let installed = self.claim.alone(self.usage == GateUse::Always, || {
            allocator.placement(breakpoints)?.install(lender, |gate| {
                self.ranges.retain(|range| *range != gate.range());
                self.ranges.push(gate.range());
                prepare(gate)?;
                allocator.linker.link_gate(gate)
            })
        });
        self.awaits_thread = installed.as_ref().is_err_and(|error| error.is::<NoThread>());
        installed.map(|(gate, links)| Gated { gate, links })
    }
}

pub(super) fn refusal(library: &Library, error: &anyhow::Error) -> Notice {
    Notice::NoGate { file: library.binary().name().to_owned(), cause: format!("{error:#}") }
}
