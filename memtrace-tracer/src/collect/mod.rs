//! The tracer's loop: follows processes, and once a tick gathers what the kernel has counted.

mod code;
mod events;
mod examine;
mod family;
mod gauges;
mod live;
mod mappings;
mod notices;
mod pacing;
mod probes;
mod release;
mod remote;
mod sweep;
mod tick;
mod tuning;

use std::collections::{HashMap, HashSet};
use std::os::fd::AsFd;
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use memtrace_common::ledger::TraceId;
use memtrace_profile::record::Update;
use memtrace_profile::time::{self, start_of};
use memtrace_profile::trace::EndReason;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

pub use self::examine::Examination;
use self::family::Followed;
use self::live::LiveTrace;
pub(crate) use self::remote::Hold;
pub use self::remote::Remote;
use self::remote::{Answer, Request};
pub(crate) use self::tick::{RawChange, RawTick, RawUpdate};
use crate::clock::WallClock;
use crate::gate::{self, Stopper};
use crate::inspect::{Modules, survive_truncated_files};
use crate::kernel::{Event, Kernel, News};
use crate::launch::{Launched, OnExit, Supervisor};
use crate::options::Options;
use crate::process::{Pid, Process};
use crate::symbolize;

/// How many ticks naming and storing may fall behind before tracing waits for them.
const MAX_BACKLOG: usize = 120;

/// What every trace works with.
struct Tools {
    modules: Modules,
    kernel: Kernel,
    options: Options,
    /// The launched process that is being held at this moment.
    hold: Option<(Pid, Stopper)>,
    has_used_gates: bool,
    /// As of the last tick.
    room: tuning::Room,
}

pub struct Tracer {
    /// Ended traces stay until their last tick has been gathered.
    traces: HashMap<TraceId, LiveTrace>,
    followed: HashMap<Pid, Followed>,
    tools: Tools,
    next_id: TraceId,
    /// Of a launched command. It says when the last of that has ended.
    supervisor: Option<Supervisor>,
    /// More processes may come, even when there is none.
    is_open_ended: bool,
    sweeper: sweep::Sweeper,
    wall_clock: WallClock,
    remote: Remote,
    requests: Receiver<Request>,
}

impl Tracer {
    /// Loads the kernel's programs.
    pub fn new(options: Options) -> Result<Self> {
        // Each thread of a target takes a descriptor, and each library two.
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
        survive_truncated_files()?;
        let kernel = Kernel::load(&options)?;
        let (remote, requests) = Remote::new()?;
        Ok(Self {
            traces: HashMap::new(),
            followed: HashMap::new(),
            tools: Tools {
                modules: Modules::new(kernel.pages.clone(), options.debug_dir.clone())?,
                hold: None,
                has_used_gates: false,
                room: tuning::Room { spare: kernel.capacity, share: None },
                kernel,

                options,
            },
            next_id: 1,
            supervisor: None,
            is_open_ended: false,
            sweeper: sweep::Sweeper::default(),
            wall_clock: WallClock::new(),
            remote,
            requests,
        })
    }

    pub fn number_traces_from(&mut self, first: memtrace_profile::trace::TraceId) {
        self.next_id = first.0;
    }

    /// Starts a command, and traces it and its descendants until all have ended. `on_exit` is told how
    /// the command ended, and whether descendants are still being traced.
    pub fn launch(&mut self, command: Launched, on_exit: OnExit) -> Result<()> {
        self.is_open_ended = true;
        self.supervisor =
            Some(command.supervise(self.remote(), !self.tools.options.no_children, on_exit)?);
        Ok(())
    }

    /// For whoever is to select processes, through [`Remote`]. Tracing then goes on until it is stopped.
    pub fn news(&mut self) -> Result<News> {
        self.is_open_ended = true;
        self.tools.kernel.news()
    }

    pub fn remote(&self) -> Remote {
        self.remote.clone()
    }

    /// Traces until every process has ended, `--duration` has passed, or it is told to stop. `store`
    /// is called on another thread, with each tick's updates.
    pub fn run(mut self, store: impl FnMut(Vec<Update>) -> Result<()> + Send) -> Result<()> {
        crate::return_free_memory();
        let (ticks, backlog) = mpsc::sync_channel(MAX_BACKLOG);
        let kernel_names = self.tools.kernel.names()?;
        thread::scope(|scope| {
            let naming = thread::Builder::new().name("symbolize".into());
            let naming =
                naming.spawn_scoped(scope, || symbolize::run(backlog, kernel_names, store))?;
            let traced = self.trace(ticks);
            drop(self);
            naming.join().map_err(|_| anyhow!("naming stacks failed"))?.and(traced)
        })
    }

    fn answer_hold(&mut self, pid: Pid, reason: Hold, reply: &Sender<Answer>) {
        // The kernel reported the cause before the process stopped.
        self.handle_events();
        self.tools.hold =
            (!matches!(reason, Hold::Exiting(_))).then(|| (pid, remote::stopper(reply.clone())));
        let was_ours = self.on_hold(pid, reason);
        self.tools.hold = None;
        let _ = reply.send(Answer::GoOn { was_ours });
    }

    fn trace(&mut self, ticks: SyncSender<RawTick>) -> Result<()> {
        let deadline =
            self.tools.options.duration.and_then(|duration| Instant::now().checked_add(duration));
        let (mut last_turn, mut next_step) = (Instant::now(), Instant::now() + pacing::STEP);
        loop {
            self.wait(deadline.map_or(next_step, |deadline| deadline.min(next_step)))?;
            if let Some(step_ms) = self.wall_clock.step() {
                let tick = RawTick { updates: self.begin_anew(step_ms)?, waiting: Vec::new() };
                // A failure is noticed at the next tick.
                let _ = ticks.send(tick);
            }
            self.handle_events();
            self.attach_those_due();
            if Instant::now() >= next_step {
                next_step = Instant::now() + pacing::STEP;
                let busy = self
                    .traces
                    .values_mut()
                    .filter_map(|trace| trace.pace(&mut self.tools).then(|| trace.process.pid()));
                busy.collect::<Vec<_>>().into_iter().for_each(|pid| self.move_to_gate(pid));
            }
            let mut is_done = deadline.is_some_and(|deadline| Instant::now() >= deadline);
            let mut waiting = Vec::new();
            while let Ok(request) = self.requests.try_recv() {
                match request {
                    Request::Stop => is_done = true,
                    Request::Flush(reply) => waiting.push(reply),
                    Request::Hold(pid, reason, reply) => self.answer_hold(pid, reason, &reply),
                    Request::Trace(process, policy, reply) => {
                        _ = reply.send(self.follow(process, policy))
                    }
                    Request::Release(pid, only_if_selected, reply) => {
                        _ = reply.send(self.release(pid, only_if_selected))
                    }
                }
            }
            is_done |= self.followed.is_empty() && !self.is_open_ended;
            if is_done {
                // The stop may be for an exit that was reported after the events above were read.
                self.handle_events();
                self.traces.values_mut().for_each(|trace| trace.end(EndReason::Detached));
            }
            // The second test keeps ticks coming while a clock that was set back a little catches up.
            let is_due = time::tick_of(time::now()).0 > self.tools.kernel.tick()
                || last_turn.elapsed() > Duration::from_millis(1500);
            if is_done || is_due || !waiting.is_empty() {
                last_turn = Instant::now();
                let tick = RawTick { updates: self.gather()?, waiting };
                if ticks.send(tick).is_err() || is_done {
                    return Ok(());
                }
            }
        }
    }

    fn wait(&self, alarm: Instant) -> Result<()> {
        let next_tick = start_of(time::Tick(self.tools.kernel.tick() + 1))
            .saturating_sub(time::now())
            .min(1000);
        let alarms = self.followed.values().filter_map(|followed| followed.due).chain([alarm]);
        let timeout = alarms
            .map(|alarm| alarm.saturating_duration_since(Instant::now()) + Duration::from_millis(1))
            .fold(Duration::from_millis(next_tick), Duration::min);
        let fds = [self.tools.kernel.events_fd(), self.remote.bell.as_fd()];
        match poll(
            &mut fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN)),
            PollTimeout::try_from(timeout)?,
        ) {
            Ok(_) | Err(nix::errno::Errno::EINTR) => _ = self.remote.bell.read(),
            Err(error) => return Err(error).context("cannot wait for events"),
        }
        Ok(())
    }

    fn handle_events(&mut self) {
        let mut refreshed = HashSet::new();
        for event in self.tools.kernel.take_events() {
            match event {
                Event::Process(pid, event) => self.on_life_event(pid, event),
                Event::Trace(id, event) => {
                    if let Some(trace) = self.traces.get_mut(&id) {
                        if refreshed.insert(id) {
                            trace.code.jit.refresh();
                        }
                        trace.on_event(event, &mut self.tools);
                    }
                }
            }
        }
        for trace in self.traces.values_mut() {
            trace.catch_up(&mut self.tools);
        }
    }
}

impl Drop for Tracer {
    /// Leaves every process as it was found.
    fn drop(&mut self) {
        self.handle_events();
        self.traces.clear();
        // Whoever waits for an answer learns from this that none will come.
        self.requests = mpsc::channel().1;
        // A process can be stopped for its patches to come out only once nobody else holds it.
        self.supervisor.take().into_iter().for_each(Supervisor::release);
        let processes = self.followed.values().filter_map(|followed| followed.process.as_ref());
        let alive = processes.filter(|process| self.tools.has_used_gates && !process.has_exited());
        for (pid, outcome) in
            gate::detach(alive.filter_map(|process| Process::open(process.pid()).ok()).collect())
        {
            if let Err(error) = outcome {
                tracing::warn!(
                    "pid {pid} keeps its gate: {error:#}. Try `memtrace detach --pid {pid}` later"
                );
            }
        }
    }
}
