//! The tracer's loop: follows processes, and once a tick gathers what the kernel has counted.

mod code;
mod family;
mod live;
mod mappings;
mod overhead;
mod probes;
mod remote;
mod tick;
mod tuning;

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use memtrace_profile::record::Update;
use memtrace_profile::time::{self, start_of};
use memtrace_profile::trace::{EndReason, TraceId};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use self::family::Followed;
use self::live::LiveTrace;
pub(crate) use self::remote::Hold;
pub use self::remote::Remote;
use self::remote::Request;
pub(crate) use self::tick::{RawChange, RawTick, RawUpdate};
use crate::inspect::{Modules, survive_truncated_files};
use crate::kernel::{Event, Kernel};
use crate::options::{Budget, Options};
use crate::process::Pid;
use crate::symbolize;

/// How many ticks naming and storing may fall behind before tracing waits for them.
const MAX_BACKLOG: usize = 120;

/// What every trace works with.
struct Tools {
    modules: Modules,
    kernel: Kernel,
    options: Options,
    budget: Budget,
}

pub struct Tracer {
    /// Ended traces stay until their last tick has been gathered. They come before `tools`, since
    /// their links must be dropped first.
    traces: HashMap<TraceId, LiveTrace>,
    followed: HashMap<Pid, Followed>,
    tools: Tools,
    next_id: TraceId,
    /// A launched command is on its way, or has descendants left.
    is_supervising: bool,
    sweeper: tick::Sweeper,
    remote: Remote,
    requests: Receiver<Request>,
}

impl Tracer {
    /// Loads the kernel's programs. `default_budget` holds unless the options give one.
    pub fn new(options: Options, default_budget: Budget) -> Result<Self> {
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
                modules: Modules::new(kernel.pages.clone(), options.debug_dir.clone()),
                kernel,
                budget: options.max_overhead.unwrap_or(default_budget),
                options,
            },
            next_id: 1,
            is_supervising: false,
            sweeper: tick::Sweeper::default(),
            remote,
            requests,
        })
    }

    pub fn number_traces_from(&mut self, first: TraceId) {
        self.next_id = first;
    }

    /// Keeps [`Self::run`] going with nothing to trace, until [`Remote::stop`].
    pub fn await_command(&mut self) {
        self.is_supervising = true;
    }

    pub fn remote(&self) -> Remote {
        self.remote.clone()
    }

    /// Traces until every process has ended, `--duration` has passed, or it is told to stop. `store`
    /// is called on another thread, with each tick's updates.
    pub fn run(mut self, store: impl FnMut(Vec<Update>) -> Result<()> + Send) -> Result<()> {
        crate::return_free_memory();
        let (ticks, backlog) = mpsc::sync_channel(MAX_BACKLOG);
        thread::scope(|scope| {
            let naming = thread::Builder::new().name("symbolize".into());
            let naming = naming.spawn_scoped(scope, || symbolize::run(backlog, store))?;
            let traced = self.trace(ticks);
            // Whoever waits for an answer learns from this that none will come.
            drop(self);
            naming.join().map_err(|_| anyhow!("naming stacks failed"))?.and(traced)
        })
    }

    fn trace(&mut self, ticks: SyncSender<RawTick>) -> Result<()> {
        let deadline =
            self.tools.options.duration.and_then(|duration| Instant::now().checked_add(duration));
        let mut last_turn = Instant::now();
        loop {
            self.wait(deadline)?;
            self.handle_events();
            self.attach_those_due();
            let mut is_done = deadline.is_some_and(|deadline| Instant::now() >= deadline);
            let mut waiting = Vec::new();
            while let Ok(request) = self.requests.try_recv() {
                match request {
                    Request::Stop => is_done = true,
                    Request::Flush(reply) => waiting.push(reply),
                    Request::Hold(pid, reason, reply) => _ = reply.send(self.on_hold(pid, reason)),
                }
            }
            is_done |= self.followed.is_empty() && !self.is_supervising;
            if is_done {
                self.traces.values_mut().for_each(|trace| trace.end(EndReason::Detached));
            }
            // The second test keeps ticks coming while a clock that was set back catches up.
            let is_due = time::tick_of(time::now()) > self.tools.kernel.tick()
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

    fn wait(&self, deadline: Option<Instant>) -> Result<()> {
        let next_tick =
            start_of(self.tools.kernel.tick() + 1).saturating_sub(time::now()).min(1000);
        let alarms = self.followed.values().filter_map(|followed| followed.due).chain(deadline);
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
        for event in self.tools.kernel.take_events() {
            match event {
                Event::Process(pid, event) => self.on_life_event(pid, event),
                Event::Trace(id, event) => {
                    if let Some(trace) = self.traces.get_mut(&id) {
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
