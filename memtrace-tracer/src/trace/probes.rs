//! How each of a process's allocators is watched: through a gate, or by probes on its own code.

use std::collections::{BTreeSet, HashMap};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::Result;
use memtrace_binary::Stamp;
use memtrace_common::address::{Address, Bias};

use super::code_map::CodeMap;
use super::library::Library;
use super::links::{DirectProbes, Linker};
use crate::gate::{self, Gate, Placement};
use crate::govern::{Phase, SamplingOrders, Watching};
use crate::kernel::{Kernel, LinkKind, Links, SyscallHook, TraceSlot};
use crate::model::{AttachFailure, Notice, Pid};
use crate::target::stop::Stopper;
use crate::target::{Claim, Hold, Process};

/// Threads that keep exiting just as they are chosen are given up on after this many.
const MAX_RELINKS: usize = 16;

/// How an allocator that is not watched yet is to be watched.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Method {
    Direct,
    /// The process is stopped for a moment, and gets a gate.
    Gate,
    /// The process is a launched one, and gets a gate while it is held.
    GateWhenHeld,
}

enum Attachment {
    Gated { gate: Gate, links: Links },
    Direct(DirectProbes),
}

pub(super) struct Probes {
    /// The key is a file and its bias. Direct probes serve every mapping of a file, and a gate only its own.
    attached: HashMap<(Stamp, Bias), (Arc<Library>, Attachment)>,
    method: Method,
    phase: Phase,
    /// The interval that the gates were last told.
    gate_interval: u64,
    /// The threads that were held on their way out. They look alive, and must not scope a link.
    leaving: BTreeSet<Pid>,
    /// How often the probes may have been silent for a moment, since that was last taken.
    gaps: u64,
    /// What has gone wrong, and nobody has been told of yet.
    notices: Vec<Notice>,
    claim: Option<Claim>,
    cpu_links: Vec<OwnedFd>,
    syscall_hook: Option<Arc<SyscallHook>>,
    slot: Arc<TraceSlot>,
    kernel: Arc<Kernel>,
}

impl Probes {
    pub(super) fn new(
        kernel: Arc<Kernel>,
        slot: Arc<TraceSlot>,
        method: Method,
        process: &Process,
    ) -> Result<Self> {
        Ok(Self {
            attached: HashMap::new(),
            method,
            phase: Phase::Record,
            gate_interval: 0,
            leaving: BTreeSet::new(),
            gaps: 0,
            notices: Vec::new(),
            claim: Some(Claim::share(process)?),
            cpu_links: Vec::new(),
            syscall_hook: Some(kernel.hook_system_calls()?),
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

    pub(super) fn sample_cpu(&mut self, process: &Process) {
        match self.kernel.sample_cpu(process) {
            Ok(links) => self.cpu_links = links,
            Err(error) => self.notices.push(Notice::NoCpuSamples { cause: format!("{error:#}") }),
        }
    }

    /// Ends recording, and takes off all probes. The patches of a gate stay until the process is cleaned.
    pub(super) fn remove_all(&mut self, pid: Pid) {
        self.slot.stop();
        self.kernel.unbind(pid, &self.slot);
        self.attached.clear();
        self.cpu_links.clear();
        (self.claim, self.syscall_hook) = (None, None);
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
        let allocators = code.libraries().filter(|library| library.allocator_file().is_some());
        let wanted: HashMap<_, _> =
            allocators.map(|library| ((library.stamp(), library.bias()), library)).collect();
        let before = self.attached.len();
        // A file that is no longer mapped may be overwritten and mapped again, and probes left on it
        // would land in the wrong code. A file that has been mapped again has lost its patches.
        self.attached.retain(|key, (known, attachment)| match (wanted.get(key), attachment) {
            (Some(library), Attachment::Gated { gate, .. }) => {
                Arc::ptr_eq(library, known) || gate.is_applied()
            }
            (library, _) => library.is_some(),
        });
        let kept = self.attached.len();
        let stopper = match (self.method, hold) {
            (Method::Gate, _) => Some(Stopper::Seize),
            (Method::GateWhenHeld, Some(hold)) => Some(Stopper::Held(hold)),
            // The thread that mapped the allocator is about to be held, and the gate goes in then.
            (Method::GateWhenHeld, None) if self.slot.expects_hold() => return Ok(kept < before),
            (Method::GateWhenHeld | Method::Direct, _) => None,
        };
        for (key, library) in wanted {
            if !self.attached.contains_key(&key)
                && let Some(attachment) = self.attach(library, code, process, stopper)?
            {
                self.attached.insert(key, (Arc::clone(library), attachment));
            }
        }
        Ok(kept < before.max(self.attached.len()))
    }

    /// `None` if the library needs nothing more, or can have nothing.
    fn attach(
        &mut self,
        library: &Library,
        code: &CodeMap,
        process: &Process,
        stopper: Option<Stopper<'_>>,
    ) -> Result<Option<Attachment>> {
        let twin = self.attached.iter().find(|((stamp, _), _)| *stamp == library.stamp());
        let has_gated_twin = match twin {
            Some((_, (_, Attachment::Direct(_)))) => return Ok(None),
            twin => twin.is_some(),
        };
        let (linker, file) =
            (Linker::new(&self.kernel, &self.slot, process), library.binary().name().to_owned());
        if let (Some(stopper), Some(claim)) = (stopper, &mut self.claim) {
            let install = || {
                let unused_text =
                    code.libraries().filter_map(|other| other.unused_text()).collect();
                let place =
                    Placement { code: library.range().clone(), bias: library.bias(), unused_text };
                let gate =
                    gate::install(library.binary().plan().gate()?, &place, process, stopper)?;
                Ok(Attachment::Gated { links: linker.link(gate.file(), &Gate::sites())?, gate })
            };
            match claim.alone(install) {
                Ok(gated) => return Ok(Some(gated)),
                Err(error) => self
                    .notices
                    .push(Notice::NoGate { file: file.clone(), cause: format!("{error:#}") }),
            }
        }
        if has_gated_twin {
            self.notices.push(Notice::SecondCopyUnwatched { file });
            return Ok(None);
        }
        // A breakpoint on a gate's jump would be restored to the file's byte, and break the jump.
        gate::remove_abandoned(process, library.range())?;
        Ok(Some(Attachment::Direct(DirectProbes::new(library, self.phase, linker)?)))
    }

    /// Puts on and takes off the direct probes as a phase needs.
    pub(super) fn enter(&mut self, phase: Phase, process: &Process) -> Result<()> {
        self.phase = phase;
        self.slot.set_recording(phase == Phase::Record);
        let linker = Linker::new(&self.kernel, &self.slot, process);
        self.attached.values_mut().try_for_each(|(library, attachment)| match attachment {
            Attachment::Direct(probes) => probes.enter(library, phase, linker),
            Attachment::Gated { .. } => Ok(()),
        })
    }

    pub(super) fn steer(&mut self, orders: SamplingOrders) {
        let SamplingOrders { is_adaptive, quota, direct, gate: gated, gate_refill } = orders;
        self.slot.steer(is_adaptive, quota, direct.interval, direct.credit);
        // Steering fails only once the process has gone.
        self.gates().for_each(|gate| _ = gate.steer(gated.interval, gated.credit, gate_refill));
        self.gate_interval = if self.gates().count() == 0 { 0 } else { gated.interval };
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
        for (library, attachment) in self.attached.values_mut() {
            match attachment {
                Attachment::Gated { gate, links } => {
                    *links = linker.link(gate.file(), &Gate::sites())?
                }
                Attachment::Direct(probes) => probes.relink(library, self.phase, linker)?,
            }
        }
        self.slot.retire_sessions();
        Ok(())
    }

    fn gates(&self) -> impl Iterator<Item = &Gate> {
        self.attached.values().filter_map(|(_, attachment)| match attachment {
            Attachment::Gated { gate, .. } => Some(gate),
            Attachment::Direct(_) => None,
        })
    }

    /// The libraries that have direct probes.
    pub(super) fn breakpoints(&self) -> Vec<Arc<Library>> {
        let direct = self
            .attached
            .values()
            .filter(|(_, attachment)| matches!(attachment, Attachment::Direct(_)));
        direct.map(|(library, _)| Arc::clone(library)).collect()
    }

    pub(super) fn is_in_gate(&self, address: Address) -> bool {
        self.gates().any(|gate| gate.range().contains(&address))
    }

    /// The widest interval of any gate, which may have raised its own; 0 if there is none.
    pub(super) fn gate_interval(&self) -> u64 {
        self.gates().filter_map(|gate| gate.interval().ok()).fold(self.gate_interval, u64::max)
    }

    pub(super) fn watching(&self) -> Watching {
        match !self.attached.is_empty() && self.gates().count() == self.attached.len() {
            true => Watching::ThroughGates,
            false => Watching::Directly,
        }
    }

    pub(super) fn describe(&self, process: &Process) -> String {
        let links = Linker::new(&self.kernel, &self.slot, process).kind();
        match (self.watching(), self.gates().next()) {
            (Watching::ThroughGates, _) => "the gate".to_owned(),
            (Watching::Directly, Some(_)) => format!("the gate and {links}"),
            (Watching::Directly, None) => links.to_string(),
        }
    }

    pub(super) fn take_gaps(&mut self) -> u64 {
        std::mem::take(&mut self.gaps)
    }

    pub(super) fn take_notices(&mut self) -> Vec<Notice> {
        std::mem::take(&mut self.notices)
    }
}
