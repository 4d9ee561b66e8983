//! How each of a process's allocators is watched: through a gate, or by probes on its own code.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::Result;
use memtrace_binary::Stamp;
use memtrace_common::address::{Address, Bias};

use super::arenas::Stage;
use super::carry::{Carried, carry_over};
use super::code_map::CodeMap;
use super::copy_guard::{CopyGuard, Probed, Writer};
use super::gating::{Allocator, Gated, Gating, refusal};
use super::library::Library;
use super::links::{DirectProbes, Linker};
use super::object_gate::{ObjectGate, Occasion};
use crate::gate::Gate;
use crate::govern::{Phase, SamplingOrders, Watching};
use crate::kernel::{Kernel, LinkKind, Links, MappingLinks, TraceSlot};
use crate::model::{AttachFailure, GateUse, Notice, Pid};
use crate::target::{Hold, Process};

/// Threads that keep exiting just as they are chosen are given up on after this many.
const MAX_RELINKS: usize = 16;

/// Python makes far too many objects for an exact start to last, and their stacks are dear. So their gate
/// gets only a part of the credit that another does.
const OBJECT_CREDIT_DIVISOR: u64 = 4;

enum Attachment {
    Gated(Gated),
    Direct(DirectProbes),
}

/// The key is a file and its bias. Direct probes serve every mapping of a file, and a gate only its own.
type Attached = HashMap<(Stamp, Bias), (Arc<Library>, Attachment)>;

pub(super) struct Probes {
    attached: Attached,
    objects: ObjectGate,
    gating: Gating,
    guard: CopyGuard,
    phase: Phase,
    /// The interval that the gates were last told.
    gate_interval: u64,
    /// The threads that were held on their way out. They look alive, and must not scope a link.
    leaving: BTreeSet<Pid>,
    /// How often the probes may have been silent for a moment, since that was last taken.
    gaps: u64,
    /// What has gone wrong, and nobody has been told of yet.
    notices: Vec<Notice>,
    mapping_links: Option<Arc<MappingLinks>>,
    slot: Arc<TraceSlot>,
    kernel: Arc<Kernel>,
}

impl Probes {
    pub(super) fn new(kernel: Arc<Kernel>, slot: Arc<TraceSlot>, gating: Gating) -> Result<Self> {
        Ok(Self {
            attached: HashMap::new(),
            objects: ObjectGate::new(),
            gating,
            guard: CopyGuard::new(Arc::clone(&slot)),
            phase: Phase::Record,
            gate_interval: 0,
            leaving: BTreeSet::new(),
            gaps: 0,
            notices: Vec::new(),
            mapping_links: Some(kernel.watch_mappings()?),
            slot,
            kernel,
        })
    }

    /// Starts recording, through probes that are all in place. A process that `is_launched` is held
    /// from now on whenever it maps code.
    pub(super) fn start(
        &mut self,
        process: &Process,
        is_launched: bool,
    ) -> Result<(), AttachFailure> {
        if is_launched {
            self.slot.hold_on_new_code();
        }
        self.slot.set_link_thread(process.thread());
        self.kernel.bind(process.pid(), &self.slot).map_err(|_| AttachFailure::TooManyProcesses)?;
        self.slot.start();
        Ok(())
    }

    /// Ends recording, and takes off all probes. The patches of a gate stay until the process is cleaned.
    pub(super) fn remove_all(&mut self, process: &Process) {
        self.slot.stop();
        self.kernel.unbind(process.pid(), &self.slot);
        // A process that has been stopped must not stay so. If it has gone, there is nothing to repair.
        let _ = self.repair_copies(process, Writer::Debugger);
        self.attached.clear();
        self.objects.unlink();
        self.gating.release();
        self.mapping_links = None;
    }

    /// Whether a hold for new code was the kernel's doing. If so, its signal is not delivered.
    pub(super) fn claim_hold(&mut self, hold: &Hold) -> bool {
        self.slot.claim_hold().then(|| hold.swallow_signal()).is_some()
    }

    /// Watches the allocators in `code`, and no others. Returns whether that has changed anything.
    pub(super) fn attach_allocators(
        &mut self,
        code: &CodeMap,
        process: &Process,
        hold: Option<&Hold>,
    ) -> Result<bool> {
        let wanted: HashMap<_, _> =
            code.allocators().map(|library| ((library.stamp(), library.bias()), library)).collect();
        let before = self.attached.len();
        // A file that is no longer mapped may be overwritten and mapped again, and probes left on it
        // would land in the wrong code. A file that has been mapped again has lost its patches.
        self.attached.retain(|key, (known, attachment)| match (wanted.get(key), attachment) {
            (Some(library), Attachment::Gated(Gated { gate, .. })) => {
                (Arc::ptr_eq(library, known) || gate.is_applied()) && !gate.is_wiped()
            }
            (library, _) => library.is_some(),
        });
        let kept = self.attached.len();
        // The thread that mapped the allocator is about to be held, and the gate goes in then.
        if hold.is_none() && self.gating.needs_holds() && self.slot.expects_hold() {
            return Ok(kept < before);
        }
        let attach = |(key, library): (_, &Arc<Library>)| {
            if !self.attached.contains_key(&key)
                && let Some(attachment) = self.attach(library, code, process, hold)?
            {
                self.attached.insert(key, (Arc::clone(library), attachment));
            }
            anyhow::Ok(())
        };
        let outcome = wanted.into_iter().try_for_each(attach);
        let has_changed = kept < before.max(self.attached.len());
        if has_changed {
            self.guard_code();
        }
        outcome.map(|()| has_changed)
    }

    /// `None` if the library needs nothing more, or can have nothing.
    fn attach(
        &mut self,
        library: &Library,
        code: &CodeMap,
        process: &Process,
        hold: Option<&Hold>,
    ) -> Result<Option<Attachment>> {
        let twin = self.attached.iter().find(|((stamp, _), _)| *stamp == library.stamp());
        if matches!(twin, Some((_, (_, Attachment::Direct(_))))) {
            return Ok(None);
        }
        let linker = Linker::new(&self.kernel, &self.slot, process);
        let allocator = Allocator { library, code, process, linker, plan: None };
        if let Some(gated) = self.gating.first_gate(allocator, hold, &mut self.notices)? {
            return Ok(Some(Attachment::Gated(gated)));
        }
        // Direct probes would land in every mapping of the file, also in one that has a gate.
        if allocator.has_patched_twin()? {
            let file = library.binary().name().to_owned();
            self.notices.push(Notice::SecondCopyUnwatched { file });
            return Ok(None);
        }
        Ok(Some(Attachment::Direct(DirectProbes::new(library, self.phase, linker)?)))
    }

    /// Sees to the gate for CPython's objects, and returns whether the trace has just got it.
    pub(super) fn attend_objects(
        &mut self,
        code: &CodeMap,
        process: &Process,
        hold: Option<&Hold>,
        arenas: Stage,
    ) -> bool {
        self.gaps += u64::from(self.objects.drop_if_bypassed());
        let (linker, malloc_has_gate) =
            (Linker::new(&self.kernel, &self.slot, process), self.has_gate());
        let occasion =
            Occasion { code, process, hold, arenas, malloc_has_gate, linker, slot: &self.slot };
        self.objects.attend(&occasion, &mut self.gating, &mut self.notices)
    }

    pub(super) fn objects(&self) -> &ObjectGate {
        &self.objects
    }

    /// Puts a gate in place of each allocator's direct probes, with no moment in which a call goes unseen.
    /// A user who has not asked for a gate is told the `reason`.
    pub(super) fn move_to_gates(
        &mut self,
        code: &CodeMap,
        process: &Process,
        orders: SamplingOrders,
        reason: Notice,
    ) -> Result<Carried> {
        // The borrowed thread maps a copy over probed code too, but one that has no breakpoints.
        self.guard.suspend();
        let linker = Linker::new(&self.kernel, &self.slot, process);
        let (mut replaced, mut gates) = (Vec::new(), Vec::new());
        for (library, attachment) in self.attached.values_mut() {
            let Attachment::Direct(probes) = attachment else { continue };
            let allocator = Allocator { library, code, process, linker, plan: None };
            match self
                .gating
                .replace(allocator, probes.breakpoints(library), |it| steer(it, orders))
            {
                Ok(gated) => replaced.push(std::mem::replace(attachment, Attachment::Gated(gated))),
                Err(error) => self.notices.push(refusal(library, &error)),
            }
            if let Attachment::Gated(Gated { gate, .. }) = attachment {
                gates.push(&*gate);
            }
        }
        let carried = (!gates.is_empty()).then(|| carry_over(&self.kernel, &self.slot, &gates));
        // The old return probes have stayed until now, for the calls that were under way.
        drop(replaced);
        self.guard_code();
        if carried.is_some() && !self.gating.is_asked_for() {
            self.notices.push(reason);
        }
        Ok(carried.transpose()?.unwrap_or_default())
    }

    /// Says why an allocator that has direct probes could not move to a gate, and changes nothing.
    pub(super) fn gate_refusal(&mut self, code: &CodeMap, process: &Process) -> Option<String> {
        let linker = Linker::new(&self.kernel, &self.slot, process);
        let mut outcomes = direct(&self.attached).map(|(library, probes)| {
            self.gating.check(
                Allocator { library, code, process, linker, plan: None },
                probes.breakpoints(library),
            )
        });
        outcomes.find_map(Result::err).map(|error| format!("{error:#}"))
    }

    fn guard_code(&mut self) {
        let probed = direct(&self.attached).map(|(library, probes)| Probed {
            name: library.binary().name().to_owned(),
            inode: library.inode(),
            edits: probes.breakpoints(library),
        });
        self.guard.guard(probed.collect());
    }

    pub(super) fn repair_copies(&mut self, process: &Process, writer: Writer<'_>) -> Result<()> {
        for file in self.guard.repair(process, writer)? {
            self.gaps += 1;
            self.notices.push(Notice::CodeMoved { file });
        }
        Ok(())
    }

    /// Sees to whatever the process has done that would make direct probes fatal.
    pub(super) fn avert_harm(&mut self, process: &Process) -> Result<()> {
        self.slot.clear_new_signal_stack();
        // A launched process is repaired under the hold that its stop brings.
        if !self.gating.is_launched() {
            self.repair_copies(process, Writer::Debugger)?;
        }
        let linker = Linker::new(&self.kernel, &self.slot, process);
        let mut unsafe_links = Vec::new();
        for (library, attachment) in self.attached.values_mut() {
            if let Attachment::Direct(probes) = attachment {
                unsafe_links.extend(probes.keep_returns_safe(library, self.phase, linker)?);
            }
        }
        self.take_off(unsafe_links, linker);
        self.guard_code();
        Ok(())
    }

    /// Takes off links whose return probes have become unsafe, and returns only once they are off.
    fn take_off(&self, links: Vec<Links>, linker: Linker<'_>) {
        // A signal stack can go again between the looks that two allocators take.
        if direct(&self.attached).any(|(_, probes)| probes.has_return_probes()) {
            links.into_iter().for_each(Links::close_now);
        } else if !links.is_empty() {
            linker.retire_returns(links);
        }
    }

    /// Puts on and takes off the direct probes as a phase needs.
    pub(super) fn enter(&mut self, phase: Phase, process: &Process) -> Result<()> {
        self.phase = phase;
        self.slot.set_recording(phase == Phase::Record);
        let linker = Linker::new(&self.kernel, &self.slot, process);
        self.attached.values_mut().try_for_each(|(library, attachment)| match attachment {
            Attachment::Direct(probes) => probes.enter(library, phase, linker),
            Attachment::Gated(_) => Ok(()),
        })
    }

    pub(super) fn steer(&mut self, orders: SamplingOrders, process: &Process) {
        let SamplingOrders { is_adaptive, quota, direct, .. } = orders;
        self.slot.steer(is_adaptive, quota, direct.interval, direct.credit);
        self.gate_interval = 0;
        let mut for_objects = orders;
        for_objects.gate.credit = orders.gate.credit.div_ceil(OBJECT_CREDIT_DIVISOR);
        let objects = self.objects.gated().map(|it| (it, for_objects));
        for (Gated { gate, .. }, orders) in
            gated(&mut self.attached).map(|it| (it, orders)).chain(objects)
        {
            // A gate falls to this trace once the memtrace that attended it has gone. All this fails only
            // if the process has gone.
            if gate.attend(process).unwrap_or(false) && steer(gate, orders).is_ok() {
                self.gate_interval = orders.gate.interval;
            }
        }
    }

    /// Notes a thread that is held on its way out, so that the probes can move before it has gone.
    pub(super) fn on_thread_leaving(&mut self, thread: Pid, process: &Process) {
        self.leaving.retain(|&earlier| process.has_live_thread(earlier));
        self.leaving.insert(thread);
    }

    /// Scopes the probes by another thread, if theirs has exited or is leaving. `was_outlived` says that
    /// the kernel saw other threads remain, though they may have gone too by now.
    pub(super) fn keep_link_thread(
        &mut self,
        process: &mut Process,
        was_outlived: bool,
    ) -> Result<()> {
        for _ in 0..MAX_RELINKS {
            let thread = process.thread();
            let (is_live, is_leaving) =
                (process.has_live_thread(thread), self.leaving.contains(&thread));
            if is_live && !is_leaving {
                break;
            }
            // Classic links fall silent when their thread exits. The others lose their breakpoints if
            // anyone's probes then come off the same file, and linking anew hides whether that happened.
            let is_certain =
                Linker::new(&self.kernel, &self.slot, process).kind() == LinkKind::Classic;
            let has_successor = process.choose_thread(&self.leaving).is_ok();
            // A thread that was held on its way out has not exited yet, or has no thread left behind it.
            if !is_leaving && (has_successor || was_outlived) {
                self.gaps += 1;
                self.notices.push(Notice::MissedCalls { is_certain });
            }
            if !has_successor {
                break;
            }
            // From here on the kernel reports the new thread's exit. If the thread has begun to exit
            // already, the next pass of this loop finds that out.
            self.slot.set_link_thread(process.thread());
            if let Err(error) = self.relink(process)
                && process.has_live_thread(process.thread())
            {
                return Err(error);
            }
        }
        Ok(())
    }

    /// Links all anew. While both sets are on, each call is seen twice, and the programs count it once.
    fn relink(&mut self, process: &Process) -> Result<()> {
        let linker = Linker::new(&self.kernel, &self.slot, process);
        let mut unsafe_links = Vec::new();
        for (library, attachment) in self.attached.values_mut() {
            if let Attachment::Direct(probes) = attachment {
                unsafe_links.extend(probes.relink(library, self.phase, linker)?);
            }
        }
        for Gated { gate, links } in gated(&mut self.attached).chain(self.objects.gated()) {
            *links = linker.link_gate(gate)?;
        }
        self.slot.retire_sessions();
        self.take_off(unsafe_links, linker);
        self.guard_code();
        Ok(())
    }

    fn gates(&self) -> impl Iterator<Item = &Gate> {
        let of_libraries = self.attached.values().filter_map(|(_, attachment)| match attachment {
            Attachment::Gated(gated) => Some(&gated.gate),
            Attachment::Direct(_) => None,
        });
        of_libraries.chain(self.objects.gate())
    }

    /// The libraries that have direct probes.
    pub(super) fn breakpoints(&self) -> Vec<Arc<Library>> {
        direct(&self.attached).map(|(library, _)| Arc::clone(library)).collect()
    }

    /// The names of the files whose direct probes see nothing, because their code has been moved.
    pub(super) fn out_of_reach(&self, code: &CodeMap) -> Vec<String> {
        let moved = direct(&self.attached).filter(|(library, _)| code.is_out_of_reach(library));
        moved.map(|(library, _)| library.binary().name().to_owned()).collect()
    }

    /// The most other traces that probe any one of the files that have direct probes.
    pub(super) fn others(&self) -> u64 {
        direct(&self.attached).map(|(_, probes)| probes.others()).max().unwrap_or(0)
    }

    pub(super) fn has_gate(&self) -> bool {
        self.gates().next().is_some()
    }

    pub(super) fn set_gate_use(&mut self, usage: GateUse) {
        self.gating.set_usage(usage);
    }

    pub(super) fn is_in_gate(&self, address: Address) -> bool {
        self.gating.is_in_gate(address)
    }

    /// The widest interval of any gate, which may have raised its own; 0 if there is none.
    pub(super) fn gate_interval(&self) -> u64 {
        self.gates().filter_map(|gate| gate.interval().ok()).fold(self.gate_interval, u64::max)
    }

    pub(super) fn watching(&self) -> Watching {
        match (self.has_gate(), direct(&self.attached).next()) {
            (true, None) => Watching::ThroughGates,
            (true, Some(_)) => Watching::BothWays(self.gating.wish()),
            (false, _) => Watching::Directly(self.gating.wish()),
        }
    }

    pub(super) fn describe(&self, process: &Process) -> String {
        let links = Linker::new(&self.kernel, &self.slot, process).kind();
        match self.watching() {
            Watching::ThroughGates => "the gate".to_owned(),
            Watching::BothWays(_) => format!("the gate and {links}"),
            Watching::Directly(_) => links.to_string(),
        }
    }

    pub(super) fn take_gaps(&mut self) -> u64 {
        std::mem::take(&mut self.gaps)
    }

    pub(super) fn take_notices(&mut self) -> Vec<Notice> {
        std::mem::take(&mut self.notices)
    }
}

fn direct(attached: &Attached) -> impl Iterator<Item = (&Arc<Library>, &DirectProbes)> {
    attached.values().filter_map(|(library, attachment)| match attachment {
        Attachment::Direct(probes) => Some((library, probes)),
        Attachment::Gated(_) => None,
    })
}

fn gated(attached: &mut Attached) -> impl Iterator<Item = &mut Gated> {
    attached.values_mut().filter_map(|(_, attachment)| match attachment {
        Attachment::Gated(gated) => Some(gated),
        Attachment::Direct(_) => None,
    })
}

fn steer(gate: &Gate, orders: SamplingOrders) -> std::io::Result<()> {
    gate.steer(orders.gate.interval, orders.gate.credit, orders.gate_refill)
}
