//! One trace while it runs: attaching, and letting go.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use memtrace_common::event::Change;
use memtrace_common::ledger::StackHash;
use memtrace_common::ledger::TraceId;
use memtrace_common::unwind::hotspot::Walker;
use memtrace_profile::text::printable;
use memtrace_profile::trace::{End, EndReason, Trace};
use memtrace_profile::{time, units};

use super::Tools;
use super::code::Code;
use super::gauges::Gauges;
use super::mappings::AddressSpace;
use super::probes::{Probes, Target};
use crate::kernel::{Lease, LinkKind, RawStack, Table};
use crate::options::Policy;
use crate::process::{Cgroup, Mapping, Pid, Process};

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
    pub(super) policy: Policy,
    pub(super) lease: Arc<Lease>,
    pub(super) code: Code,
    pub(super) space: AddressSpace,
    pub(super) gauges: Gauges,
    /// Those that have not been passed on yet.
    pub(super) stacks: HashMap<StackHash, RawStack>,
    pub(super) changes: Vec<Change>,
    /// The kernel's copies of `code`. The last is current, and a program may still be reading another.
    pub(super) code_tables: Vec<Table>,
    /// What the kernel was last told of its runtime.
    pub(super) walker: Option<Walker>,
    /// How many mappings of code `code` reflects.
    pub(super) code_serial: u64,
    /// How many of the kernel's reports of new code have arrived.
    pub(super) code_events: u64,
    pub(super) probes: Probes,
    cpu_links: Vec<OwnedFd>,
    _system_calls: Rc<OwnedFd>,
}

impl LiveTrace {
    pub(super) fn attach(
        id: TraceId,
        process: Process,
        policy: Policy,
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
            id: memtrace_profile::trace::TraceId(id),
            pid: process.pid().0,
            name: process.name()?,
            executable: executable.to_string_lossy().into_owned(),
            container: cgroup.container.clone(),
            pod: policy.pod.clone(),
            ..Trace::default()
        };
        let mut live = Self {
            trace,
            lease: tools.kernel.slots.lease()?,
            code: Code::new(&process)?,
            space: AddressSpace::default(),
            gauges: Gauges::new(&process, cgroup.limit(&process), &tools.options),
            stacks: HashMap::new(),
            code_tables: Vec::new(),
            walker: None,
            code_serial: 0,
            code_events: 0,
            probes: Probes::default(),
            cpu_links: Vec::new(),
            _system_calls: tools.kernel.watch_system_calls()?,
            changes: Vec::new(),
            policy,
            process,
        };
        live.lease.held.set(matches!(start, Start::Held { .. }).into());
        let mappings = live.process.mappings()?;
        live.code.replace_all(&mappings, &live.process, &mut tools.modules);
        live.code.jit.refresh();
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
        state.id.set(self.trace.id.0.into());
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
                Err(error) => self.warn(format!("its CPU time is not sampled: {error:#}. Where kernel.perf_event_paranoid is 3, that takes CAP_SYS_ADMIN; --cpu-hz 0 does without")),
            }
        }
        Ok(())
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

    pub(super) fn end(&mut self, reason: EndReason) {
        if self.trace.is_live() {
            self.lease.id.set(0);
            self.trace.end = Some(End { at_ms: time::now(), reason });
            self.probes = Probes::default();
            self.cpu_links.clear();
            tracing::info!("{} {reason}", self.trace);
        }
    }
}
