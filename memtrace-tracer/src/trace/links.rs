//! Links probes to a process's files: to an allocator's own code, or to its gate.

use std::collections::VecDeque;
use std::fs::File;
use std::mem::replace;
use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result};
use memtrace_common::probe::{Argument, Role, Site};
use memtrace_common::trace::returns;

use super::library::Library;
use crate::gate::{Edit, Gate};
use crate::govern::Phase;
use crate::kernel::{Crowd, Kernel, LinkKind, Links, TraceSlot};
use crate::target::Process;
use crate::target::arch::has_shadow_stack;

/// A call that is under way is seen to its end, though the probes move this often meanwhile.
const MAX_MOVES_IN_A_CALL: usize = 4;
/// The calls that are under way get this long to end. It is two periods of a CPU quota.
const DRAIN: Duration = Duration::from_millis(200);

/// Makes links that count in one slot, scoped by one process's chosen thread.
#[derive(Clone, Copy)]
pub(super) struct Linker<'a> {
    kernel: &'a Kernel,
    slot: &'a Arc<TraceSlot>,
    process: &'a Process,
}

impl<'a> Linker<'a> {
    pub(super) fn new(kernel: &'a Kernel, slot: &'a Arc<TraceSlot>, process: &'a Process) -> Self {
        Self { kernel, slot, process }
    }

    /// The better links are scoped by a process's first thread, and need that to be alive.
    pub(super) fn kind(self) -> LinkKind {
        match self.process.thread() == self.process.pid() {
            true => self.kernel.link_kind(),
            false => LinkKind::Classic,
        }
    }

    pub(super) fn link(self, file: &File, sites: &[Site]) -> Result<Links> {
        let links = self.kernel.link(self.kind(), file, sites, self.process.thread(), self.slot);
        match self.kind() == self.kernel.link_kind() {
            true => links,
            false => links.context("its first thread has exited, so it needs classic uprobes"),
        }
    }

    pub(super) fn link_gate(self, gate: &Gate) -> Result<Links> {
        self.link(gate.file(), &gate.sites(self.kernel.has_calling_probes()))
    }

    /// Takes off a trace's last return probes, once probes on `ret` instructions have taken their place.
    pub(super) fn retire_returns(self, links: Vec<Links>) {
        // A session link sees both ends of a call, so it must first stop beginning any. Of the other
        // kinds the entries come off first, and the kernel's wait for that lets the calls end.
        if self.kind() == LinkKind::Session {
            self.slot.set_returns(returns::DRAINING);
            sleep(DRAIN);
        }
        links.into_iter().for_each(Links::close_now);
        self.slot.set_returns(returns::OFF);
    }

    /// Older kernels fail to change the second copy of a return address that a shadow stack holds. And a
    /// return probe in a signal handler is fatal if the handler's stack lies above the thread's own.
    fn may_probe_returns(self) -> Result<bool> {
        Ok(self.kernel.has_safe_return_probes()
            && !has_shadow_stack(self.process)?
            && !self.kernel.has_high_signal_stack(self.process.pid())?)
    }
}

/// The probes on one allocator's own code. The first field is the first to come off.
pub(super) struct DirectProbes {
    /// These see blocks begin.
    starts: Option<Links>,
    /// These see all else.
    ends: Option<Links>,
    /// The return probes of the last few link threads. From Linux 6.13 on, the kernel reports a return
    /// only to the links that were on when the call began.
    earlier_returns: VecDeque<[Option<Links>; 2]>,
    has_return_probes: bool,
    crowd: Crowd,
}

impl DirectProbes {
    pub(super) fn new(library: &Library, phase: Phase, linker: Linker<'_>) -> Result<Self> {
        let mut probes = Self {
            starts: None,
            ends: None,
            earlier_returns: VecDeque::new(),
            has_return_probes: linker.may_probe_returns()?,
            crowd: linker.kernel.join_crowd(library.stamp()),
        };
        if probes.has_return_probes {
            linker.slot.set_returns(returns::ON);
        }
        probes.enter(library, phase, linker).map(|()| probes)
    }

    /// Moves the probes to the thread that `linker` has. If return probes have become unsafe, this returns
    /// the old links, which are still on.
    pub(super) fn relink(
        &mut self,
        library: &Library,
        phase: Phase,
        linker: Linker<'_>,
    ) -> Result<Vec<Links>> {
        let Self { starts, ends, has_return_probes, .. } = Self::new(library, phase, linker)?;
        let old = [replace(&mut self.starts, starts), replace(&mut self.ends, ends)];
        if replace(&mut self.has_return_probes, has_return_probes) && !has_return_probes {
            let earlier = self.earlier_returns.drain(..).flatten();
            return Ok(old.into_iter().chain(earlier).flatten().collect());
        }
        self.earlier_returns.push_front(old.map(|links| links.map(Links::into_returns)));
        self.earlier_returns.truncate(MAX_MOVES_IN_A_CALL);
        Ok(Vec::new())
    }

    pub(super) fn has_return_probes(&self) -> bool {
        self.has_return_probes
    }

    /// The number of other traces that probe the same file, each of which makes every hit dearer.
    pub(super) fn others(&self) -> u64 {
        self.crowd.others()
    }

    /// Links anew if return probes have become unsafe, and then returns the old links.
    pub(super) fn keep_returns_safe(
        &mut self,
        library: &Library,
        phase: Phase,
        linker: Linker<'_>,
    ) -> Result<Vec<Links>> {
        let is_unsafe = self.has_return_probes && !linker.may_probe_returns()?;
        if is_unsafe { self.relink(library, phase, linker) } else { Ok(Vec::new()) }
    }

    /// The edits that would take the breakpoints of these probes out of the library's code.
    pub(super) fn breakpoints(&self, library: &Library) -> Vec<Edit> {
        library.without_breakpoints(&library.binary().plan().sites(self.has_return_probes))
    }

    /// Puts on and takes off the probes as a phase needs.
    pub(super) fn enter(
        &mut self,
        library: &Library,
        phase: Phase,
        linker: Linker<'_>,
    ) -> Result<()> {
        let Some(file) = library.allocator_file() else { return Ok(()) };
        let is_start = |site: &Site| {
            matches!(site.probe.role, Role::ALLOCATE_INTO | Role::DUPLICATE | Role::RESOLVE)
                || site.probe.role == Role::ALLOCATE && site.probe.pointer == Argument::ABSENT
        };
        let sites = library.binary().plan().sites(self.has_return_probes);
        let (start_sites, end_sites): (Vec<_>, Vec<_>) = sites.into_iter().partition(is_start);
        for (links, sites, is_wanted) in [
            (&mut self.ends, end_sites, phase != Phase::Rest),
            (&mut self.starts, start_sites, phase == Phase::Record),
        ] {
            if !is_wanted {
                *links = None;
            } else if links.is_none() {
                let failure = || format!("cannot probe {}", library.binary().name());
                *links = Some(linker.link(file, &sites).with_context(failure)?);
            }
        }
        Ok(())
    }
}
