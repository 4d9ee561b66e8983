//! The loaded programs and their maps, as every trace shares them. Any thread may use these.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, Once, PoisonError, Weak};

use anyhow::{Result, bail};
use memtrace_binary::Stamp;
use memtrace_common::ledger::{ChangeKey, Clock, MANY_CHANGES, StackHash, StackKey};
use memtrace_common::probe::Site;
use memtrace_common::sampling::RawWeight;
use memtrace_common::trace::{Followed, Hits, Slot};
use memtrace_common::walk::{RuntimeWalker, hotspot, python};
use memtrace_profile::time::Tick;
use memtrace_profile::trace::TraceId;

use super::blocks::BlockTable;
use super::closer::Links;
use super::collector::Changes;
use super::cpu::CpuSampler;
use super::hazards;
use super::hook::{self, Hook};
use super::late_map::LateMap;
use super::layout::Layout;
use super::map::{GracePeriod, Map};
use super::mapping_hook::{MappingHooks, MappingLinks};
use super::programs::Programs;
use super::selftest::{self, Costs};
use super::slots::{Slots, TraceSlot};
use super::sys;
use super::tables::Pages;
use super::uprobes::{LinkKind, Uprobes};
use crate::model::{DebugSwitches, KernelMember, Pid, Settings};
use crate::target::{Process, restrictions};

/// The table of blocks is shared by all traces, and holds at least this many.
const MIN_BLOCKS: u32 = 1 << 20;

pub(crate) struct Kernel {
    programs: Arc<Programs>,
    uprobes: Uprobes,
    link_kind: LinkKind,
    costs: Costs,
    has_safe_return_probes: bool,
    cpu_sampler: Option<CpuSampler>,
    mapping_hooks: MappingHooks,
    signal_stacks_program: OwnedFd,
    crowds: Mutex<HashMap<Stamp, Weak<()>>>,
    life_hooks: [Hook; 3],
    _life_links: Vec<OwnedFd>,
    slots: Arc<Slots>,
    pages: Arc<Pages>,
    processes: Map<u32, Followed>,
    /// Each stack has the last second in which the programs met it again, or 0.
    stacks: Map<StackKey, u64>,
    hotspot_walkers: Map<u64, hotspot::Walker>,
    python_walkers: Map<u64, python::Walker>,
    blocks: BlockTable,
    more_changes: [LateMap<ChangeKey, [RawWeight; 2]>; 2],
    enlargement: Once,
    grace_period: GracePeriod,
}

/// What the kernel may have kept from the programs. It counts that for all processes together.
#[derive(Clone, Copy)]
pub(crate) struct Skips {
    pub(crate) life_events: bool,
    /// The program on mapping calls has been skipped, and has no spare.
    pub(crate) mapping_calls: bool,
    /// A program on mapping calls and its spare have both been skipped, which is seldom for the same call.
    pub(crate) calls_for_audit: bool,
}

impl Skips {
    pub(crate) fn any(self) -> bool {
        self.life_events || self.mapping_calls || self.calls_for_audit
    }
}

/// The traces that have direct probes on one file.
pub(crate) struct Crowd(Arc<()>);

impl Crowd {
    pub(crate) fn others(&self) -> u64 {
        Arc::strong_count(&self.0) as u64 - 1
    }
}

impl Kernel {
    pub(crate) fn load(settings: &Settings) -> Result<Self> {
        let grace_period = GracePeriod::new().or_else(explain_refusal)?;
        let layout = Layout::read()?;
        let programs = Arc::new(Programs::new(&layout)?);
        let more_changes = |side| LateMap::new(&programs, "MORE_CHANGES", side, MANY_CHANGES);
        let life_hooks = [
            Hook::load(&programs, c"sched_process_fork", &["process_fork", "fork_spare"])?,
            Hook::load(&programs, c"sched_process_exec", &["process_exec", "exec_spare"])?,
            Hook::load(&programs, c"sched_process_exit", &["thread_exit"; 2])?,
        ];
        let (mut uprobes, slots) = (Uprobes::new(Arc::clone(&programs)), Slots::open(&programs)?);
        let (link_kind, costs) = selftest::best_link(&uprobes, &slots, settings.debug)?;
        if settings.debug.contains(DebugSwitches::EMPTY_PROGRAMS) {
            uprobes.use_empty_programs();
        }
        Ok(Self {
            uprobes,
            link_kind,
            costs,
            has_safe_return_probes: !(settings.debug.contains(DebugSwitches::NO_RETURN_PROBES)
                || layout.has_uretprobe_syscall && hazards::seccomp_filters_return_probes()),
            cpu_sampler: CpuSampler::load(&programs, settings.cpu_hz)?,
            mapping_hooks: MappingHooks::choose(&programs, &layout, &slots, settings.debug)?,
            signal_stacks_program: programs.load_iterator("signal_stacks")?,
            crowds: Mutex::default(),
            _life_links: hook::link_all(&life_hooks)?,
            life_hooks,
            slots,
            pages: Pages::new(programs.map("PAGES")?),
            processes: programs.map("PROCESSES")?,
            stacks: programs.map("STACKS")?,
            hotspot_walkers: programs.map("HOTSPOT_WALKERS")?,
            python_walkers: programs.map("PYTHON_WALKERS")?,
            blocks: BlockTable::open(&programs, settings.max_blocks.max(MIN_BLOCKS))?,
            more_changes: [more_changes(0)?, more_changes(1)?],
            enlargement: Once::new(),
            grace_period,
            programs,
        })
    }

    pub(super) fn programs(&self) -> &Programs {
        &self.programs
    }

    /// The best kind of link that works on this kernel.
    pub(crate) fn link_kind(&self) -> LinkKind {
        self.link_kind
    }

    /// The nanoseconds that these hits took, on a file where `others` other traces have links too.
    pub(crate) fn cost_of(&self, hits: Hits, others: u64) -> u64 {
        self.costs.of(hits, others)
    }

    /// Whether a probe on the right `nop` makes a system call in place of a trap.
    pub(crate) fn has_calling_probes(&self) -> bool {
        self.costs.has_calling_probes()
    }

    /// Counts the caller among the traces that probe a file, for as long as the result is held.
    pub(crate) fn join_crowd(&self, file: Stamp) -> Crowd {
        let mut crowds = self.crowds.lock().unwrap_or_else(PoisonError::into_inner);
        crowds.retain(|_, crowd| crowd.strong_count() > 0);
        let crowd = crowds.get(&file).and_then(Weak::upgrade).unwrap_or_default();
        crowds.insert(file, Arc::downgrade(&crowd));
        Crowd(crowd)
    }

    pub(crate) fn has_safe_return_probes(&self) -> bool {
        self.has_safe_return_probes
    }

    /// Whether any thread of a process has a signal stack above its own stack.
    pub(crate) fn has_high_signal_stack(&self, pid: Pid) -> io::Result<bool> {
        let mut found = sys::iterate_threads(self.signal_stacks_program.as_fd(), pid)?;
        Ok(found.read(&mut [0])? > 0)
    }

    pub(crate) fn blocks(&self) -> &BlockTable {
        &self.blocks
    }

    /// Makes the large maps, unless that has been done. Until then there is room for one trace under
    /// `--sample auto`, whose credit keeps it from filling more than half of the table in a second.
    pub(crate) fn enlarge_maps(&self) {
        self.enlargement.call_once(|| {
            let made = self.more_changes.iter().try_for_each(LateMap::make);
            if let Err(error) = made.and_then(|()| self.blocks.enlarge()) {
                tracing::warn!(
                    "cannot enlarge the BPF maps: {error}. Allocations that find no room will count \
                     as lost. Give memtrace more memory, or lower --max-blocks"
                );
            }
        });
    }

    /// The larger map of changes for this side of the clock, if it has been made.
    pub(super) fn more_changes(&self, clock: Clock) -> Option<&Changes> {
        self.more_changes[clock.side()].get()
    }

    /// The CPU time that one sample stands for.
    pub(super) fn cpu_period_ns(&self) -> u64 {
        self.cpu_sampler.as_ref().map_or(0, CpuSampler::period_ns)
    }

    pub(crate) fn pages(&self) -> &Arc<Pages> {
        &self.pages
    }

    /// Takes a slot for a new trace. `on_release` is called once nothing uses the slot any more,
    /// which is when the last of the trace's links has been closed.
    pub(crate) fn take_slot(
        &self,
        id: TraceId,
        on_release: impl FnOnce() + Send + Sync + 'static,
    ) -> Option<Arc<TraceSlot>> {
        self.slots.take(id, Box::new(on_release))
    }

    pub(crate) fn link(
        &self,
        kind: LinkKind,
        file: &File,
        sites: &[Site],
        thread: Pid,
        slot: &Arc<TraceSlot>,
    ) -> Result<Links> {
        self.uprobes.attach(kind, file, sites, thread, slot)
    }

    /// Samples a process's CPU time until the links are dropped. There are none under `--cpu-hz 0`.
    pub(crate) fn sample_cpu(&self, process: &Process, stride: u64) -> Result<Vec<OwnedFd>> {
        self.cpu_sampler.as_ref().map_or(Ok(Vec::new()), |sampler| sampler.attach(process, stride))
    }

    /// Has the mapping calls of traced processes reported, for as long as anyone holds the result.
    pub(crate) fn watch_mappings(&self) -> Result<Arc<MappingLinks>> {
        self.mapping_hooks.link()
    }

    /// What may have been skipped since the last call. Only the engine's loop calls this.
    pub(crate) fn take_skips(&self) -> Skips {
        let (has_skipped, has_spares) =
            (self.mapping_hooks.take_skips(), self.mapping_hooks.has_spares());
        Skips {
            mapping_calls: has_skipped && !has_spares,
            calls_for_audit: has_skipped && has_spares,
            life_events: hook::take_skips(&self.life_hooks),
        }
    }

    /// Has the forks, execs and exit of a process reported from now on.
    pub(crate) fn follow(&self, pid: Pid) -> io::Result<()> {
        self.processes.set(&pid.0, &entry(pid, Slot::NONE))
    }

    pub(crate) fn unfollow(&self, pid: Pid) {
        self.processes.remove(&pid.0);
    }

    pub(crate) fn followed(&self) -> io::Result<Vec<KernelMember>> {
        let mut members = Vec::new();
        self.processes.for_each(|&pid, entry| {
            let (ancestor, shares_memory) = (Pid(entry.ancestor), entry.shares_memory != 0);
            members.push(KernelMember { pid: Pid(pid), ancestor, shares_memory });
        })?;
        Ok(members)
    }

    /// Counts a followed process's mappings and CPU samples in `slot`. This fails once the process
    /// has exited, since the kernel then no longer follows it.
    pub(crate) fn bind(&self, pid: Pid, slot: &TraceSlot) -> io::Result<()> {
        self.processes.replace(&pid.0, &entry(pid, slot.number()))
    }

    /// Forgets what the kernel knew of a trace that has ended, before its slot goes to another.
    pub(crate) fn unbind(&self, pid: Pid, slot: &TraceSlot) {
        if self.processes.get(&pid.0).is_ok_and(|entry| entry.slot == slot.number()) {
            // The process may have exited since, and then there is nothing left to change.
            let _ = self.processes.replace(&pid.0, &entry(pid, Slot::NONE));
        }
        self.hotspot_walkers.remove(&slot.key());
        self.python_walkers.remove(&slot.key());
        // What cannot be read stays behind, and takes a few bytes.
        let _ = self.blocks.forget_heaps(slot);
    }

    pub(crate) fn set_walker(&self, slot: &TraceSlot, walker: &RuntimeWalker) -> io::Result<()> {
        match walker {
            RuntimeWalker::HotSpot(walker) => self.hotspot_walkers.set(&slot.key(), walker),
            RuntimeWalker::Python(walker) => self.python_walkers.set(&slot.key(), walker),
        }
    }

    /// Makes the kernel report a stack again the next time that it meets it.
    pub(crate) fn forget_stack(&self, slot: &TraceSlot, stack: StackHash) {
        if self.stacks.remove(&StackKey { trace: slot.key(), stack }) {
            slot.count_forgotten_stack();
        }
    }

    /// Forgets the stacks of the `live` traces that have not come up again `since` then, and every stack
    /// of a dead trace.
    pub(crate) fn sweep_stacks<'a>(
        &self,
        since: Tick,
        live: impl Fn(TraceId) -> Option<&'a Arc<TraceSlot>>,
        is_dead: impl Fn(TraceId) -> bool,
    ) -> io::Result<()> {
        self.stacks.for_each(|key, &met| {
            let trace = TraceId(key.trace as u32);
            match live(trace) {
                Some(slot) if met < since.0.into() => self.forget_stack(slot, key.stack),
                None if is_dead(trace) => _ = self.stacks.remove(key),
                _ => {}
            }
        })
    }

    /// Returns once every run of a program that had begun has finished.
    pub(crate) fn wait_for_programs(&self) -> io::Result<()> {
        self.grace_period.wait()
    }
}

fn entry(pid: Pid, slot: Slot) -> Followed {
    Followed { ancestor: pid.0, slot, shares_memory: 0 }
}

fn explain_refusal<T>(error: io::Error) -> Result<T> {
    if let Some(ban) = restrictions::bpf_ban() {
        bail!(ban);
    }
    match error.raw_os_error() {
        Some(libc::EPERM | libc::EACCES) => bail!(
            "tracing needs privileges that this process lacks. Run it as root, with sudo; in a \
             container, add the capabilities BPF, PERFMON and SYS_PTRACE"
        ),
        _ => bail!(
            "this kernel cannot run BPF programs: {error}. memtrace needs Linux 6.1 or later with CONFIG_BPF_SYSCALL"
        ),
    }
}
