//! One trace while it runs: attaching, keeping up with the process, and letting go.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, bail};
use memtrace_common::ledger::StackHash;
use memtrace_profile::render::printable;
use memtrace_profile::trace::{End, EndReason, Trace, TraceId};
use memtrace_profile::{time, units};

use super::Tools;
use super::code::Code;
use super::gauges::Gauges;
use super::mappings::AddressSpace;
use super::probes::{Approach, Probes, Target};
use crate::gate::Stopper;
use crate::inspect::BlindSpot;
use crate::kernel::{Lease, LinkKind, RawStack, Table, TraceEvent};
use crate::options::{Options, Sampling};
use crate::process::{Cgroup, Mapping, Pid, Process};

const NO_ALLOCATOR: &str = "it has no allocator that memtrace can see. If the binary is static and stripped, \
    pass its debug file with --debug-dir; or try --metric mapped_space";

/// How the process stood when we came to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Start {
    Running,
    /// It has run untraced since it was born of a fork or an exec.
    Late {
        born: Instant,
    },
    /// It has not run yet, and will be held whenever it maps code.
    Held {
        is_fork: bool,
    },
}

pub(super) struct LiveTrace {
    pub(super) trace: Trace,
    pub(super) process: Process,
    pub(super) lease: Arc<Lease>,
    pub(super) code: Code,
    pub(super) space: AddressSpace,
    pub(super) gauges: Gauges,
    /// Those that have not been passed on yet.
    pub(super) stacks: Vec<(StackHash, RawStack)>,
    /// The kernel's copies of `code`. The last is current, and a program may still be reading another.
    pub(super) code_tables: Vec<Table>,
    /// How many mappings of code `code` reflects.
    code_serial: u64,
    /// How many of the kernel's reports of new code have arrived.
    pub(super) code_events: u64,
    pub(super) probes: Probes,
    cpu_links: Vec<OwnedFd>,
}

impl LiveTrace {
    pub(super) fn attach(
        id: TraceId,
        process: Process,
        start: Start,
        tools: &mut Tools,
    ) -> Result<Self> {
        let executable =
            process.executable().context("cannot inspect it, which takes CAP_SYS_PTRACE")?;
        if let Some(kind) = process.foreign_architecture() {
            bail!("it is {kind}, and memtrace traces only x86-64 programs");
        }
        let cgroup = Cgroup::of(&process);
        let trace = Trace {
            id,
            pid: process.pid().0,
            name: process.name()?,
            executable: executable.to_string_lossy().into_owned(),
            container: cgroup.container.clone(),
            ..Trace::default()
        };
        let mut live = Self {
            trace,
            lease: tools.kernel.slots.lease()?,
            code: Code::new(&process)?,
            space: AddressSpace::default(),
            gauges: Gauges::new(&process, cgroup, &tools.options),
            stacks: Vec::new(),
            code_tables: Vec::new(),
            code_serial: 0,
            code_events: 0,
            probes: Probes::default(),
            cpu_links: Vec::new(),
            process,
        };
        live.lease.held.set(matches!(start, Start::Held { .. }).into());
        let mappings = live.process.mappings()?;
        live.code.replace_all(&mappings, &live.process, &mut tools.modules);
        live.publish_code(tools)?;
        live.begin(start, &mappings, tools)?;
        tracing::info!("tracing pid {} ({})", live.trace.pid, printable(&live.trace.name));
        Ok(live)
    }

    /// Starts recording, through probes that are all in place.
    fn begin(&mut self, start: Start, inspected: &[Mapping], tools: &mut Tools) -> Result<()> {
        let state = &self.lease;
        self.gauges.steering.apply(state, self.probes.gates());
        state.anchor.set(self.process.thread.0.into());
        tools.kernel.processes.replace(&self.trace.pid, &state.slot).context("it has exited")?;
        state.id.set(self.trace.id.into());
        self.trace.started_ms = time::now();
        self.gauges.start(&self.process);
        if start != (Start::Held { is_fork: false }) {
            self.trace.resident_at_attach = self.gauges.levels.resident_bytes;
            self.trace.anonymous_at_attach = self.gauges.levels.anonymous_bytes;
        }
        if let Start::Late { born } = start {
            let gap = units::duration(born.elapsed().as_millis() as u64);
            self.notice(format!("its first {gap} were not traced"));
        }

        // Inspecting took a while, and only from here on does the kernel report changes.
        let mappings = self.process.mappings().unwrap_or_default();
        self.space = AddressSpace::new(&mappings, self.process.heap_start().unwrap_or(0));
        let is_code = |mapping: &&Mapping| mapping.is_executable && mapping.inode != 0;
        if !mappings.is_empty()
            && !mappings.iter().filter(is_code).eq(inspected.iter().filter(is_code))
        {
            self.code.replace_all(&mappings, &self.process, &mut tools.modules);
            self.catch_up(tools);
        }
        if let Some(sampler) = &tools.kernel.cpu_sampler {
            match sampler.attach(&self.process) {
                Ok(links) => self.cpu_links = links,
                Err(error) => self.warn(format!("its CPU time is not sampled: {error:#}")),
            }
        }
        Ok(())
    }

    pub(super) fn on_event(&mut self, event: TraceEvent, tools: &mut Tools) {
        match event {
            TraceEvent::Stack(hash, stack) => self.stacks.push((hash, stack)),
            TraceEvent::Snapshot { hash, registers, bytes } => {
                self.stacks.push((hash, self.code.walk(registers, &bytes)))
            }
            TraceEvent::Mapping(mut call) => {
                if self.probes.gates().any(|gate| gate.range().contains(&call.result)) {
                    // That memory is ours, and counts no more than a file does.
                    call.arguments[3] &= !(libc::MAP_ANONYMOUS as u64);
                }
                for range in self.space.apply(&call, tools.kernel.tick()) {
                    self.code.remove(range);
                }
            }
            TraceEvent::Code { serial, mapping } => {
                self.code.add(&mapping, &self.process, &mut tools.modules);
                self.code_serial = self.code_serial.max(serial);
                self.code_events += 1;
            }
        }
    }

    /// Tells the kernel of new code, and probes any new allocator.
    pub(super) fn catch_up(&mut self, tools: &mut Tools) {
        if self.code.has_changed
            && self.trace.is_live()
            && let Err(error) = self.publish_code(tools)
        {
            self.warn_unless_gone(&error);
        }
    }

    fn approach(&self, tools: &Tools) -> Approach {
        let is_launched = self.lease.held.get() != 0;
        let Options { gate, no_gate, sample, .. } = tools.options;
        match &tools.hold {
            _ if no_gate || sample == Sampling::Exact || !gate && !is_launched => Approach::Direct,
            _ if !is_launched => Approach::Gate(Stopper::Seize),
            Some((pid, stopper)) if *pid == self.process.pid() => Approach::Gate(stopper.clone()),
            _ if self.lease.holds.get() > 0 => Approach::Wait,
            _ => Approach::Direct,
        }
    }

    fn publish_code(&mut self, tools: &mut Tools) -> Result<()> {
        self.code.has_changed = false;
        let table = self
            .code
            .store(&tools.kernel.pages)
            .context("no room for the list of its libraries")?;
        self.lease.code_ranges.set(table.root().into());
        self.lease.code_known.set(self.code_serial);
        self.code_tables.push(table);
        let approach = self.approach(tools);
        tools.has_used_gates |= matches!(approach, Approach::Gate(_));
        let mut target =
            Target { process: &self.process, lease: &self.lease, kernel: &mut tools.kernel };
        if self.probes.cover(&self.code, &approach, self.gauges.pacer.phase, &mut target)? {
            self.gauges.steering.apply(&self.lease, self.probes.gates());
        }
        self.trace.probes = self.probes.describe(&target);
        for refusal in std::mem::take(&mut self.probes.refusals) {
            self.warn_unless_gone(&anyhow!(refusal));
        }
        for allocator in self.code.libraries().flat_map(|library| &library.module.plan.allocators) {
            if !self.trace.allocators.iter().any(|name| name == allocator.name) {
                self.trace.allocators.push(allocator.name.to_owned());
            }
        }
        Ok(())
    }

    /// Reads `/proc` again, when the events are known not to have told the whole story.
    pub(super) fn reread_code(&mut self, tools: &mut Tools) {
        let serial = self.lease.code_mapped.get();
        if let Some(mappings) = self.process.mappings().ok().filter(|mappings| !mappings.is_empty())
        {
            self.code.replace_all(&mappings, &self.process, &mut tools.modules);
            self.code_serial = serial;
            self.catch_up(tools);
        }
    }

    /// Scopes the probes by another thread, since theirs is `leaving` or, with `None`, has left.
    pub(super) fn move_anchor(&mut self, leaving: Option<Pid>, tools: &mut Tools) {
        let old = self.process.thread;
        self.gauges.read_memory(&self.process);
        let were_classic = old != self.process.pid() || tools.kernel.link_kind == LinkKind::Classic;
        let is_needed = leaving.is_none_or(|thread| thread == old);
        if !is_needed || !self.trace.is_live() || self.process.find_live_thread(Some(old)).is_err()
        {
            return;
        }
        self.lease.anchor.set(self.process.thread.0.into());
        let mut target =
            Target { process: &self.process, lease: &self.lease, kernel: &mut tools.kernel };
        if self.probes.relink(self.gauges.pacer.phase, &mut target).is_ok() {
            self.trace.probes = self.probes.describe(&target);
            if were_classic && leaving.is_none() {
                self.warn("calls were missed for a moment when the thread that the probes were tied to exited".to_owned());
            }
        }
    }

    /// Deals with a stop for new code. Returns false if the kernel had sent no signal for one.
    pub(super) fn on_code_hold(&mut self, tools: &mut Tools) -> bool {
        let is_ours = self.lease.holds.get() > 0;
        if is_ours {
            self.lease.holds.subtract(1);
            self.code.has_changed = true;
            self.catch_up(tools);
        }
        is_ours
    }

    /// Rids a child that is not to be traced of what it has inherited.
    pub(super) fn release_child(&self, child: Pid, tools: &mut Tools) {
        let mut clear = || {
            let (process, lease) = (&Process::open(child)?, &tools.kernel.slots.lease()?);
            self.probes.clear_from(&mut Target { process, lease, kernel: &mut tools.kernel })
        };
        if let Err(error) = clear() {
            tracing::debug!("pid {child} keeps its parent's probes: {error:#}");
        }
    }

    pub(super) fn end(&mut self, reason: EndReason) {
        if self.trace.is_live() {
            self.lease.id.set(0);
            self.trace.end = Some(End { at_ms: time::now(), reason });
            self.probes = Probes::default();
            self.cpu_links.clear();
            tracing::info!("{} {reason}", self.trace);
        }
    }

    /// Says where memory may lie that the trace cannot see.
    pub(super) fn note_blind_spots(&mut self) {
        let spots = self
            .code
            .libraries()
            .filter_map(|library| Some((library.module.blind_spot?, &library.module.name)));
        let mut notices: Vec<String> = spots.map(|(spot, name)| match spot {
            BlindSpot::Go => format!("{name} is written in Go, whose heap memtrace cannot see. Use Go's own pprof for that, or try --metric mapped_space"),
            BlindSpot::Stripped(allocator) => format!("{name} has {allocator} linked in and its symbols stripped, so memtrace cannot see that heap. Pass its debug file with --debug-dir, or try --metric mapped_space"),
        }).collect();
        // A program that has just begun is still loading its libraries.
        let has_settled = self.trace.resident_at_attach > 0
            || !self.trace.is_live()
            || time::now() > self.trace.started_ms + 1000;
        if !self.trace.allocators.is_empty() {
            self.trace.notices.retain(|notice| notice != NO_ALLOCATOR);
        } else if notices.is_empty() && has_settled {
            notices.push(NO_ALLOCATOR.to_owned());
        }
        notices.extend(std::mem::take(&mut self.code.problems));
        notices.into_iter().for_each(|notice| self.warn(notice));
    }

    /// Whatever is being done to a process fails when it exits, and that is no news.
    pub(super) fn warn_unless_gone(&mut self, error: &anyhow::Error) {
        if Process::open(self.process.pid()).is_ok() {
            self.warn(format!("{error:#}"));
        }
    }

    pub(super) fn warn(&mut self, notice: String) {
        let line = format!("{}: {}", self.trace, printable(&notice));
        if self.notice(notice) {
            tracing::warn!("{line}");
        }
    }

    /// Returns whether it is new.
    fn notice(&mut self, notice: String) -> bool {
        const MAX_NOTICES: usize = 16;
        let is_new =
            !self.trace.notices.contains(&notice) && self.trace.notices.len() < MAX_NOTICES;
        self.trace.notices.extend(is_new.then_some(notice));
        is_new
    }
}
