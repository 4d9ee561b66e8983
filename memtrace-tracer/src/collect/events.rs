//! Keeps a trace in step with its process: with its new stacks, its mappings and its code.

use anyhow::{Context, Result, anyhow};
use memtrace_common::ledger::StackHash;

use super::Tools;
use super::live::LiveTrace;
use super::probes::{Approach, Target};
use crate::gate::Stopper;
use crate::kernel::{RawStack, TraceEvent};
use crate::options::GateUse;

impl LiveTrace {
    pub(super) fn on_event(&mut self, event: TraceEvent, tools: &mut Tools) {
        match event {
            TraceEvent::Stack(hash, stack) => self.add_stack(hash, stack),
            TraceEvent::Snapshot { hash, registers, bytes } => {
                self.add_stack(hash, self.code.walk(registers, &bytes))
            }
            TraceEvent::Change(change) => self.changes.push(change),
            TraceEvent::Mapping(mut call) => {
                if self.code.jit.manages(call.result)
                    || self.probes.gates().any(|gate| gate.range().contains(&call.result))
                {
                    // A collected heap, or our own memory, counts no more than a file does.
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

    fn add_stack(&mut self, hash: StackHash, mut stack: RawStack) {
        // With its map full, the kernel reports a stack again and again.
        self.stacks.entry(hash).or_insert_with(|| {
            self.code.jit.name_runtime_frames(&mut stack);
            stack
        });
    }

    /// Tells the kernel of new code, and probes any new allocator.
    pub(super) fn catch_up(&mut self, tools: &mut Tools) {
        let walker = self.code.jit.walker().map(|(walker, _)| walker);
        if (self.code.has_changed || walker != self.walker.as_ref())
            && self.trace.is_live()
            && let Err(error) = self.publish_code(tools)
        {
            self.warn_unless_gone(&error);
        }
    }

    fn approach(&self, tools: &Tools) -> Approach {
        let is_launched = self.lease.held.get() != 0;

        match &tools.hold {
            _ if self.policy.gate != GateUse::Always || !tools.options.allows_gate() => {
                Approach::Direct
            }
            _ if !is_launched => Approach::Gate(Stopper::Seize),
            Some((pid, stopper)) if *pid == self.process.pid() => Approach::Gate(stopper.clone()),
            _ if self.lease.holds.get() > 0 => Approach::Wait,
            _ => Approach::Direct,
        }
    }

    pub(super) fn publish_code(&mut self, tools: &mut Tools) -> Result<()> {
        self.code.has_changed = false;
        self.walker = self.code.jit.walker().map(|(walker, _)| *walker);
        if let Some(walker) = &self.walker {
            tools.kernel.walkers.set(&self.trace.id.0.into(), walker)?;
        }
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
}
