//! The tracer as its users see it: set it up, give it processes, and run it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use memtrace_common::trace::Hits;
use memtrace_profile::trace::TraceId;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::event_loop::EventLoop;
use super::handle::{TracerHandle, outcome_of_trace};
use super::message::Message;
use super::ticks::Ticks;
use crate::govern::STEP;
use crate::kernel::{Kernel, KernelNames, LinkKind, ProcessEvents};
use crate::model::{NamedTick, Pid, Policy, Settings};
use crate::survey::Surveyor;
use crate::target::{Launched, NotAlone, OnExit, Process, Supervisor};
use crate::trace::Input;
use crate::{gate, naming};

/// What the tracer has found out, for `memtrace doctor`.
pub struct Examination {
    /// The best kind of link that the kernel has.
    pub links: String,
    pub has_only_classic_links: bool,
    pub trap_ns: u64,
    /// The traced libraries that have no more names than those they export.
    pub stripped: BTreeSet<String>,
    /// Why each process that could not move to a gate could not.
    pub gate_refusals: BTreeMap<Pid, String>,
}

/// Dropping the tracer leaves every process as it was found.
pub struct Tracer {
    /// The loop is gone once the tracer has shut down.
    event_loop: Option<EventLoop>,
    supervisor: Option<Supervisor>,
    handle: TracerHandle,
    surveyor: Surveyor,
    queries: Receiver<Sender<()>>,
    duration: Option<Duration>,
    follows_children: bool,
    debug_cache: naming::DebugCache,
    kernel: Arc<Kernel>,
}

impl Tracer {
    /// Loads the kernel's programs.
    pub fn new(settings: Settings) -> Result<Self> {
        // Each thread of a target takes a descriptor, and each library two.
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
        let kernel = Arc::new(Kernel::load(&settings)?);
        let (duration, follows_children) = (settings.duration, settings.follows_children);
        let debug_cache =
            naming::DebugCache::new(settings.debug_cache.clone(), settings.debug_cache_bytes);
        let (event_loop, (asker, queries)) =
            (EventLoop::new(Arc::clone(&kernel), settings)?, mpsc::channel());
        let handle = TracerHandle::new(event_loop.mailbox().clone(), asker, event_loop.audience());
        let asker = handle.clone();
        Ok(Self {
            surveyor: Surveyor::start(
                Box::new(move |id| asker.facts(id)),
                Arc::downgrade(&kernel),
            )?,
            event_loop: Some(event_loop),
            supervisor: None,
            handle,
            queries,
            duration,
            follows_children,
            debug_cache,
            kernel,
        })
    }

    fn event_loop(&mut self) -> &mut EventLoop {
        self.event_loop.as_mut().expect("only `run` and `drop` shut the tracer down")
    }

    pub fn handle(&self) -> TracerHandle {
        self.handle.clone()
    }

    pub fn surveyor(&self) -> Surveyor {
        self.surveyor.clone()
    }

    pub fn number_traces_from(&mut self, first: TraceId) {
        self.event_loop().number_traces_from(first);
    }

    /// Starts tracing a process and, unless the settings or the policy say otherwise, its descendants.
    /// Returns once the probes are live.
    pub fn follow(&mut self, process: &Process, policy: Policy) -> Result<()> {
        let answer = self.handle.ask_to_trace(process, policy);
        Ok(outcome_of_trace(process.pid(), self.wait_for(&answer)?)?)
    }

    /// Runs the loop, without turns, until there is an answer or none can come.
    fn wait_for<T>(&mut self, answers: &Receiver<T>) -> Result<Option<T>> {
        loop {
            match answers.try_recv() {
                Err(TryRecvError::Empty) => self.event_loop().round(Instant::now() + STEP, None)?,
                answer => return Ok(answer.ok()),
            }
        }
    }

    /// Starts a command, and traces it and its descendants until all have ended.
    pub fn launch(&mut self, command: Launched, policy: Policy, on_exit: OnExit) -> Result<()> {
        let (handle, event_loop) = (self.handle(), self.event_loop());
        event_loop.stay_open();
        event_loop.expect_launch(policy);
        let mailbox = event_loop.mailbox().clone();
        let (on_hold, on_end) =
            (move |hold| mailbox.send(Message::Hold(hold)), move || handle.stop());
        self.supervisor =
            Some(Supervisor::start(command, on_hold, on_end, self.follows_children, on_exit)?);
        Ok(())
    }

    /// Hands over the events by which a selector learns of processes, to ask for them through the
    /// [`TracerHandle`]. Tracing then goes on until it is stopped. A second call fails.
    pub fn process_events(&mut self) -> Result<ProcessEvents> {
        self.event_loop().stay_open();
        ProcessEvents::attach(&self.kernel)
    }

    pub fn examine(&mut self) -> Result<Examination> {
        let (reply, answers) = mpsc::channel();
        self.event_loop().broadcast(move || Input::Examine(reply.clone()));
        let (mut binaries, mut gate_refusals) = (Vec::new(), BTreeMap::new());
        while let Some(findings) = self.wait_for(&answers)? {
            binaries.extend(findings.binaries);
            gate_refusals.extend(findings.gate_refusal.map(|refusal| (findings.pid, refusal)));
        }
        let stripped = binaries
            .iter()
            .filter(|binary| binary.is_stripped() && !binary.name().starts_with('['));
        Ok(Examination {
            links: self.kernel.link_kind().to_string(),
            has_only_classic_links: self.kernel.link_kind() == LinkKind::Classic,
            trap_ns: self.kernel.cost_of(Hits { emulated: 1, ..Hits::default() }, 0),
            stripped: stripped.map(|binary| binary.name().to_owned()).collect(),
            gate_refusals,
        })
    }

    /// Traces until every process has ended, the duration has passed, or it is told to stop. `store`
    /// is called on another thread, with each tick.
    pub fn run(mut self, store: impl FnMut(NamedTick) -> Result<()> + Send) -> Result<()> {
        let ((ticks, backlog), kernel_names) = (Ticks::new(), KernelNames::load(&self.kernel)?);
        let deadline = self.duration.and_then(|duration| Instant::now().checked_add(duration));
        let mailbox = self.event_loop().mailbox().clone();
        let on_allocator_stacks =
            move |id, stacks| mailbox.send_quietly(Message::AllocatorStacks(id, stacks));
        let surveyor = self.surveyor();
        // `self` outlives the naming, so a query that comes after the last turn waits for the store.
        thread::scope(|scope| {
            let cache = self.debug_cache.clone();
            let name =
                || naming::run(backlog, kernel_names, cache, &surveyor, on_allocator_stacks, store);
            let naming = thread::Builder::new().name("naming".into()).spawn_scoped(scope, name)?;
            let traced = self
                .event_loop
                .as_mut()
                .map_or(Ok(()), |it| it.run(ticks, &self.queries, deadline));
            self.shut_down();
            naming
                .join()
                .map_err(|_| anyhow!("symbolization has crashed. This is a bug in memtrace"))?
                .and(traced)
        })
    }

    fn shut_down(&mut self) {
        let gated = self.event_loop.take().map(EventLoop::shut_down).unwrap_or_default();
        // A thread can be borrowed to take the patches out only once nobody else holds it.
        self.supervisor.take().into_iter().for_each(Supervisor::release);
        for (pid, outcome) in gate::detach(gated, |_| Ok(false)) {
            // Another memtrace that traces the process takes the gate out at its own end.
            if let Some(error) = outcome.err().filter(|error| !error.is::<NotAlone>()) {
                tracing::warn!(
                    "pid {pid} keeps its gate (the sampler that memtrace patched into it): \
                     {error:#}. To remove it, run `memtrace detach --pid {pid}` later"
                );
            }
        }
    }
}

impl Drop for Tracer {
    fn drop(&mut self) {
        self.shut_down();
    }
}
