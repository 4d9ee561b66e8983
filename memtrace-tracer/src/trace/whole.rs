//! Puts the owners of a trace together, and passes each input to those that it concerns.

use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use memtrace_common::address::Address;
use memtrace_common::event::Mapping as Call;
use memtrace_common::frame::ModuleId;
use memtrace_common::ledger::StackHash;
use memtrace_profile::profile::PYTHON_ARENAS;
use memtrace_profile::time::{self, Tick};
use memtrace_profile::trace::{End, Flows, Levels, Loss, Point, Trace as StoredTrace};

use super::arenas::Stage;
use super::code_map::CodeMap;
use super::code_table::CodeTable;
use super::copy_guard::Writer;
use super::cost_control::CostControl;
use super::description::Description;
use super::gating::Gating;
use super::growth::Growth;
use super::late_changes::LateChanges;
use super::mappings::AddressSpace;
use super::memory_meter::MemoryMeter;
use super::probes::Probes;
use super::protocol::{Assignment, Findings, Gathering, Input, Report, Turn};
use super::runtime_heaps::RuntimeHeaps;
use super::snapshot;
use super::stacks::StackBuffer;
use crate::govern::Watching;
use crate::kernel::{Kernel, TraceEvent, TraceSlot};
use crate::model::{
    AttachFailure, Extras, Notice, RawStack, RawUpdate, Settings, Start, TraceFacts,
};
use crate::modules::{Loader, ModuleCache};
use crate::runtime::Runtimes;
use crate::target::{Cgroup, Hold, HoldCause, Process};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Life {
    Recording {
        since: Instant,
    },
    /// Nothing has been recorded since this instant, and the last changes are still to be gathered.
    Ended {
        at: Instant,
    },
    /// The last update has been made.
    Finished,
}

/// Only the worker that has a trace changes it, and only through the methods in this file. Each owner
/// is changed by its own methods. Two are lent to another: the code map tells `runtimes` of each new
/// binary, and the probes choose the thread of `process`. `slot` and `kernel` are shared with the loop
/// and with the kernel's programs, and [`TraceSlot`] says who writes what.
pub(crate) struct Trace {
    life: Life,
    process: Process,
    description: Description,
    code: CodeMap,
    runtimes: Runtimes,
    heaps: RuntimeHeaps,
    probes: Probes,
    control: CostControl,
    memory: MemoryMeter,
    growth: Growth,
    space: AddressSpace,
    stacks: StackBuffer,
    late: LateChanges,
    /// Whether a new stack lies in a file that was made executable by `mprotect`, which the kernel
    /// does not report as new code.
    has_stray_frames: bool,
    /// What the engine has not been told yet.
    reports: Vec<Report>,
    slot: Arc<TraceSlot>,
    kernel: Arc<Kernel>,
}

impl Trace {
    /// Inspects a process, puts its probes in place and starts recording. That can take seconds.
    pub(crate) fn attach(
        assignment: Assignment,
        kernel: Arc<Kernel>,
        modules: Arc<ModuleCache>,
        settings: &Settings,
    ) -> Result<Self, AttachFailure> {
        let pid = assignment.pid;
        let process = Process::open(pid).map_err(|_| AttachFailure::Gone)?;
        // Whatever is done to a process fails when it exits, and that is no news.
        Self::begin(process, assignment, kernel, modules, settings).map_err(|failure| {
            if Process::open(pid).is_ok() { failure } else { AttachFailure::Gone }
        })
    }

    fn begin(
        process: Process,
        Assignment { policy, start, slot, hold, tick, .. }: Assignment,
        kernel: Arc<Kernel>,
        modules: Arc<ModuleCache>,
        settings: &Settings,
    ) -> Result<Self, AttachFailure> {
        let failed = |error: anyhow::Error| AttachFailure::Probes(format!("{error:#}"));
        let cgroup = Cgroup::of(&process);
        let mut description = Description::of(&process, slot.id(), &cgroup, &policy, settings)?;
        let root = process.root().map_err(|error| AttachFailure::NoRoot(error.to_string()))?;
        let loader = Loader::new(modules, root, settings.debug_dirs.as_slice().into());
        let mut code = CodeMap::new(loader, CodeTable::new(Arc::clone(&kernel), Arc::clone(&slot)));
        let mut runtimes = Runtimes::default();
        code.rescan(0, &process, &mut runtimes).ok_or(AttachFailure::Gone)?;
        runtimes.refresh();
        code.publish(runtimes.walkers()).map_err(failed)?;

        let gating = Gating::new(policy.gate, start.is_held(), &process).map_err(failed)?;
        let mut probes =
            Probes::new(Arc::clone(&kernel), Arc::clone(&slot), gating).map_err(failed)?;
        probes.attach_allocators(&code, &process, hold.as_ref()).map_err(failed)?;
        if probes.attend_objects(&code, &process, hold.as_ref(), Stage::Unseen) {
            description.add_allocator(StoredTrace::PYTHON);
        }
        let mut control = CostControl::new(
            Arc::clone(&kernel),
            Arc::clone(&slot),
            policy.budget,
            settings,
            &process,
        );
        control.steer(&mut probes, &process);
        probes.start(&process, start.is_held())?;
        let life = Life::Recording { since: Instant::now() };

        let memory = MemoryMeter::new(&process, cgroup.limit(&process));
        let nothing = Levels::default();
        let unseen = if start == Start::HeldAtExec { &nothing } else { memory.levels() };
        description.begin(time::now(), unseen);
        let growth = Growth::from(unseen);
        if let Start::Late { born } = start {
            description.note(Notice::LateStart(born.elapsed()));
        }
        // Inspecting took a while, and only from here on does the kernel report changes.
        let mappings = code.rescan(0, &process, &mut runtimes).unwrap_or_default();
        control.sample_cpu(&process);
        let mut trace = Self {
            life,
            space: AddressSpace::new(&mappings, process.heap_start().unwrap_or_default(), tick),
            reports: vec![Report::Breakpoints(probes.breakpoints())],
            process,
            description,
            code,
            runtimes,
            heaps: RuntimeHeaps::new(settings.turns_go_profile_on),
            probes,
            control,
            memory,
            growth,
            stacks: StackBuffer::default(),
            late: LateChanges::default(),
            has_stray_frames: false,
            slot,
            kernel,
        };
        trace.sync_code(hold.as_ref());
        trace.keep_link_thread(false);
        // The kernel has reported new signal stacks only since recording began.
        trace.avert_harm();
        trace.follow_moved_code();
        let (name, has_gate) = (trace.description.name().to_owned(), trace.probes.has_gate());
        trace.reports.push(Report::Attached { name, has_gate });
        Ok(trace)
    }

    fn is_recording(&self) -> bool {
        matches!(self.life, Life::Recording { .. })
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.life == Life::Finished
    }

    /// Whether the process's memory stands still, and CPU samples would show if it got busy.
    pub(crate) fn may_doze(&self) -> bool {
        self.memory.is_still() && self.control.samples_cpu()
    }

    /// Whether the trace has work to do even without any input.
    pub(crate) fn wants_visit(&self, now: Instant) -> bool {
        self.is_recording() && (self.control.wants_reading(now) || self.slot.needs_attention())
    }

    /// Handles a batch of inputs, and returns what the engine must know.
    pub(crate) fn handle(&mut self, inputs: impl Iterator<Item = Input>) -> Vec<Report> {
        let mut inputs = inputs.peekable();
        if inputs.peek().is_some() {
            self.runtimes.refresh();
            self.heaps.go().inspect(|heap| heap.keep_on());
        }
        for input in inputs {
            match input {
                Input::Event(event) => self.on_event(event),
                Input::Turn(turn, gathering) => self.on_turn(turn, *gathering),
                Input::Hold(hold) => self.on_hold(&hold),
                Input::LinkThreadExited => self.keep_link_thread(true),
                Input::SetPolicy(policy) => {
                    self.control.set_budget(policy.budget);
                    self.probes.set_gate_use(policy.gate);
                    self.description.set_pod(policy.pod);
                }
                Input::AllocatorStacks(stacks) => self.space.add_allocator_stacks(stacks),
                Input::Warn(notice) => self.description.warn(notice),
                // The asker may have stopped waiting.
                Input::Examine(answer) => _ = answer.send(self.findings()),
                Input::Survey(answer) => _ = answer.send(self.facts()),
                Input::End(end, stopped) => self.end(end, stopped),
            }
        }
        self.sync_code(None);
        if self.slot.needs_attention() {
            self.avert_harm();
        }
        if self.wants_visit(Instant::now()) {
            self.govern();
        }
        std::mem::take(&mut self.reports)
    }

    fn on_event(&mut self, event: TraceEvent) {
        match event {
            TraceEvent::Stack(hash, stack) => self.add_stack(hash, stack),
            TraceEvent::Snapshot(snapshot, bytes) => {
                let hash = snapshot.hash;
                let python =
                    self.stacks.take(StackHash(!hash.0)).map(|it| it.frames).unwrap_or_default();
                self.add_stack(
                    hash,
                    snapshot::walk(&snapshot, &bytes, &python, &self.code, &self.runtimes),
                )
            }
            // If the snapshot is lost, a change for it must not find these words in its place.
            TraceEvent::PythonFrames(hash, words) => {
                self.stacks.add(StackHash(!hash.0), Instant::now(), || words)
            }
            TraceEvent::Spilled(clock, change) => self.late.add_spilled(clock, change),
            TraceEvent::HeapDestroyed(clock, heap) => self.late.add_destroyed_heap(clock, heap),
            TraceEvent::MappingCall(call) => self.on_mapping_call(call),
            TraceEvent::Code { serial, mapping } => {
                self.code.on_mapped(serial, mapping, &self.process, &mut self.runtimes)
            }
        }
    }

    fn on_mapping_call(&mut self, mut call: Call) {
        let address = Address(call.result);
        let mut is_exempt = self.runtimes.manages(address) || self.probes.is_in_gate(address);
        if self.heaps.arenas().is_some_and(|it| it.on_call(&call, self.stacks.unused(call.stack))) {
            // Behind a gate the objects are counted, so their arenas are not, just as those of `malloc`.
            is_exempt = self.probes.objects().gate().is_some();
            call.stack = StackHash::PYTHON_ARENAS;
            self.stacks
                .add(call.stack, Instant::now(), || self.runtimes.labelled_stack(PYTHON_ARENAS));
        }
        if self.space.confirms(&call, || self.process.mappings().unwrap_or_default()) {
            self.code.on_call(&call, self.space.apply(&call, is_exempt));
        }
    }

    fn add_stack(&mut self, hash: StackHash, mut stack: RawStack) {
        self.stacks.add(hash, Instant::now(), || {
            let mut homeless = stack.frames.iter().filter(|frame| frame.module() == ModuleId::NONE);
            self.has_stray_frames |= homeless.any(|frame| {
                let address = Address(frame.address());
                self.space.is_file(address) && !self.code.covers(address)
            });
            self.code.attach_binaries(&mut stack);
            self.runtimes.name_own_frames(&mut stack);
            stack
        });
    }

    fn on_hold(&mut self, hold: &Hold) {
        match hold.cause() {
            HoldCause::MappedCode if self.probes.claim_hold(hold) => {
                self.catch_up_with_code(Some(hold));
                if self.slot.needs_attention() {
                    self.avert_harm();
                }
            }
            HoldCause::CopiedCode => {
                let repaired = self.probes.repair_copies(&self.process, Writer::Holder(hold));
                self.after_probing(repaired);
            }
            HoldCause::ThreadExiting(thread) => {
                // This may be the process's last moment with any memory.
                self.memory.read_all(&self.process);
                self.heaps
                    .go()
                    .into_iter()
                    .for_each(|it| it.read_if_due(&self.code, &self.process));
                self.probes.on_thread_leaving(thread, &self.process);
                self.keep_link_thread(false);
            }
            HoldCause::MappedCode | HoldCause::Forked | HoldCause::Executed => {}
        }
    }

    /// Takes in all the code that has been mapped so far, without waiting for the reports of it.
    fn catch_up_with_code(&mut self, hold: Option<&Hold>) {
        let serial = self.slot.code_mapped();
        if !self.code.has_all_up_to(serial) {
            self.code.rescan(serial, &self.process, &mut self.runtimes);
        }
        self.sync_code(hold);
    }

    /// Tells the kernel of new code, and watches any new allocator.
    fn sync_code(&mut self, hold: Option<&Hold>) {
        if !self.is_recording() {
            return;
        }
        let published = self.code.publish(self.runtimes.walkers());
        if matches!(published, Ok(false)) && hold.is_none() {
            return;
        }
        let attached = self.probes.attach_allocators(&self.code, &self.process, hold);
        if !matches!(attached, Ok(false)) {
            self.control.steer(&mut self.probes, &self.process);
            self.reports.push(Report::Breakpoints(self.probes.breakpoints()));
        }
        self.code.libraries().for_each(|library| self.description.add_binary(library.binary()));
        self.after_probing(published.and(attached).map(drop));
        self.heaps.find(&self.code, &self.process);
        self.attend_objects(hold);
    }

    fn attend_objects(&mut self, hold: Option<&Hold>) {
        let Some(stage) = self.heaps.arenas().map(|arenas| arenas.stage()) else { return };
        if self.is_recording() && self.probes.attend_objects(&self.code, &self.process, hold, stage)
        {
            self.control.steer(&mut self.probes, &self.process);
            self.description.add_allocator(StoredTrace::PYTHON);
            self.catch_up_with_code(None);
            self.after_probing(Ok(()));
        }
    }

    fn keep_link_thread(&mut self, was_outlived: bool) {
        if self.is_recording() {
            let outcome = self.probes.keep_link_thread(&mut self.process, was_outlived);
            self.after_probing(outcome);
        }
    }

    /// Describes the probes as they are now, and passes on what went wrong with them.
    fn after_probing(&mut self, outcome: Result<()>) {
        self.description.set_probes(self.probes.describe(&self.process));
        if self.probes.watching() == Watching::ThroughGates {
            self.description.forget_refusals();
        }
        let mut notices = [self.probes.take_notices(), self.control.take_notices()].concat();
        notices.extend(
            outcome.err().map(|error| Notice::ProbesFailed { cause: format!("{error:#}") }),
        );
        // Whatever is done to a process fails when it exits, and that is no news.
        notices.retain(|notice| notice.holds_after_exit() || !self.process.is_gone());
        notices.into_iter().for_each(|notice| self.description.warn(notice));
    }

    fn avert_harm(&mut self) {
        if self.is_recording() {
            let outcome = self.probes.avert_harm(&self.process);
            self.after_probing(outcome);
        }
    }

    fn govern(&mut self) {
        let outcome = self.control.enforce(&mut self.probes, &self.code, &self.process);
        if !matches!(outcome, Ok(false)) {
            // Until the kernel knows a new gate's mappings, every stack near them is a snapshot, and
            // those soon fill the ring. So the gate is announced only after this.
            self.catch_up_with_code(None);
            self.reports.push(Report::Breakpoints(self.probes.breakpoints()));
            self.after_probing(outcome.map(drop));
            self.attend_objects(None);
        }
    }

    /// Puts a gate into any allocator that the direct probes cannot reach, or says that it is not seen.
    fn follow_moved_code(&mut self) {
        if self.probes.out_of_reach(&self.code).is_empty() {
            return;
        }
        self.govern();
        let unseen = self.probes.out_of_reach(&self.code);
        unseen.into_iter().for_each(|file| self.description.warn(Notice::CodeMoved { file }));
    }

    fn facts(&self) -> TraceFacts {
        let (budget, cores) = (self.control.survey_budget(), self.control.cores());
        TraceFacts { budget, cores, mappings: self.space.traced() }
    }

    fn findings(&mut self) -> Findings {
        Findings {
            pid: self.process.pid(),
            binaries: self.code.libraries().map(|library| Arc::clone(library.binary())).collect(),
            gate_refusal: self.probes.gate_refusal(&self.code, &self.process),
        }
    }

    fn end(&mut self, end: End, stopped: Instant) {
        let Life::Recording { since } = self.life else { return };
        self.code.libraries().for_each(|library| self.description.add_binary(library.binary()));
        self.probes.remove_all(&self.process);
        self.heaps.go().into_iter().for_each(|heap| heap.finish(&self.code, &self.process));
        self.control.stop_sampling_cpu();
        // If the engine stopped the slot during the attach, the attach then started it again. In that
        // case recording went on until the line above.
        self.life = Life::Ended { at: if since < stopped { stopped } else { Instant::now() } };
        self.description.end(end);
        self.reports.extend([Report::Breakpoints(Vec::new()), Report::LetGo]);
    }

    fn on_turn(&mut self, turn: Turn, gathering: Gathering) {
        let Gathering { mut changes, counters, is_deferred, code_mapped } = gathering;
        let until = match self.life {
            Life::Recording { since }
                if turn.finished < since && changes.is_empty() && counters.losses.is_empty() =>
            {
                // The turn was over before the trace began.
                return self.space.on_turn(Tick(turn.next.second()), turn.began);
            }
            Life::Recording { .. } => turn.finished,
            Life::Ended { at } => at,
            Life::Finished => return,
        };
        let rise = counters.rise;
        if is_deferred {
            self.control.on_idle_turn(counters.totals, turn.finished);
        }
        let mut flows =
            self.control.on_turn(counters, &mut changes, [turn.began, until], &self.probes);
        flows.losses.add(Loss::MappingCalls, turn.skips.mapping_calls.into());
        flows.losses.add(Loss::ProcessEvents, turn.skips.life_events.into());
        if self.is_recording() && !is_deferred {
            self.memory.follow(&self.process);
            self.heaps.go().into_iter().for_each(|it| it.read_if_due(&self.code, &self.process));
            self.make_up_for(&flows, code_mapped, turn);
            if let Some(capacity) = turn.capacity {
                let held_bytes = self.memory.levels().held_bytes();
                self.control.on_second(capacity, held_bytes, &mut self.probes, &self.process);
            }
        } else if until < turn.began {
            // Only a trace that had ended before the turn is sure to have nothing in the next tick.
            self.life = Life::Finished;
        }
        let reported = (!self.is_finished()).then_some(turn.began);
        flows.losses.add(Loss::MappingCalls, self.space.correct(reported));

        // Nobody knows how many calls a gap in the probes hid, so each counts as one lost event.
        flows.losses.add(Loss::ProcessEvents, self.probes.take_gaps());
        let destroyed =
            self.late.take_destroyed(turn.next, (&self.kernel, &self.slot), &mut flows.losses);
        changes.extend(
            self.late.take_spilled(turn.next).chain(destroyed).chain(self.space.take_changes()),
        );
        let mut stacks = self.stacks.take_used(&changes);
        if let Some(heap) = self.heaps.go() {
            heap.take_changes(turn.tick, &mut changes, &mut stacks);
            flows.sample_interval = flows.sample_interval.max(heap.interval());
        }
        self.stacks.expire(turn.began, |hash| {
            self.kernel.forget_stack(&self.slot, hash);
            Instant::now()
        });
        self.space.on_turn(Tick(turn.next.second()), turn.began);
        self.code.on_turn(turn.began);

        let of_perf_map =
            self.runtimes.name_from_perf_map(stacks.values_mut(), &self.process, self.code.root());
        let notices = self.code.take_notices().into_iter().chain(of_perf_map);
        notices.for_each(|notice| self.description.warn(notice));
        let levels = Levels { overhead: self.control.overhead(), ..self.memory.levels().clone() };
        let (anonymous_growth, managed_growth) =
            self.growth.follow(&levels, &self.process, &self.runtimes);
        self.heaps.arenas().into_iter().for_each(|arenas| arenas.on_turn(anonymous_growth));
        self.attend_objects(None);
        self.describe_runtimes();
        self.description.check_for_allocator();
        let update = RawUpdate {
            extras: Extras { rise, anonymous_growth, managed_growth, ..Extras::default() },
            trace: self.description.stored(self.is_finished()),
            point: Point { start: turn.tick, end: turn.tick + 1, levels, flows },
            names: self.runtimes.take_names(),
            stacks,
            changes,
        };
        self.reports.push(Report::Update(turn.number, Box::new(update)));
    }

    fn describe_runtimes(&mut self) {
        let mut notices = [self.runtimes.notices(), self.heaps.notices()].concat();
        notices.extend(self.heaps.arenas().and_then(|it| self.probes.objects().notice(it.stage())));
        self.description.set_runtime(self.runtimes.describe(), notices);
    }

    /// Looks at the process again if the events up to a turn may not have told the whole story.
    fn make_up_for(&mut self, flows: &Flows, code_mapped: u64, turn: Turn) {
        let has_lost_calls = flows.losses.get(Loss::MappingCalls) > 0 || flows.mapping_interval > 0;
        let resident = self.memory.levels().resident_bytes;
        let wants_audit = self.space.wants_audit(turn.skips.calls_for_audit, resident, turn.began);
        let lacks_code = self.code.is_in_doubt() || !self.code.has_all_up_to(code_mapped);
        if std::mem::take(&mut self.has_stray_frames) || has_lost_calls || wants_audit || lacks_code
        {
            match self.code.rescan(code_mapped, &self.process, &mut self.runtimes) {
                Some(mappings) if has_lost_calls => self.space.reconcile(&mappings),
                Some(mappings) if wants_audit => self.space.audit(&mappings),
                Some(_) | None => {}
            }
        }
        if flows.losses.get(Loss::ProcessEvents) > 0 {
            self.keep_link_thread(false);
        }
        self.sync_code(None);
        self.follow_moved_code();
    }
}
