//! One round of the loop: wait, drain, decide, act. And once a second, a turn.

use std::sync::mpsc::{Receiver, Sender};
use std::sync::{Arc, Weak};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use memtrace_binary::Interests;
use memtrace_profile::text::printable;
use memtrace_profile::time::{self, Tick, start_of};
use memtrace_profile::trace::TraceId;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::clock::WallClock;
use super::doze::{CROWD, Occasion, ROLL_CALL_SECONDS};
use super::family_edge::{FamilyEdge, Loan};
use super::housekeeping::Housekeeping;
use super::message::{Mailbox, Message, Visit};
use super::seats::Seats;
use super::ticks::Ticks;
use super::workers::Workers;
use crate::family::Event as FamilyEvent;
use crate::govern::STEP;
use crate::kernel::{Collector, Event, Kernel, LifeEvent, TraceEvent};
use crate::model::{DebugSwitches, Notice, Policy, Settings};
use crate::modules::ModuleCache;
use crate::runtime::variable_prefixes;
use crate::target::{Process, is_readable};
use crate::trace::{Input, Report, Turn};

/// A trace that has not finished this long after the stop is left behind, so that the other
/// processes are still rid of their gates within the 30 s that Kubernetes allows.
const STOP_PATIENCE: Duration = Duration::from_secs(20);

/// While new stacks keep coming, the ring is drained only this often. Each drain wakes a worker, which costs
/// more than a dozen stacks do.
const STACK_BATCH: Duration = Duration::from_micros(500);

pub(super) struct EventLoop {
    collector: Collector,
    family: FamilyEdge,
    seats: Seats,
    workers: Workers,
    housekeeping: Housekeeping,
    mailbox: Mailbox,
    messages: Receiver<Message>,
    wall_clock: WallClock,
    next_step: Instant,
    next_drain: Instant,
    /// Others hold a copy of this while they want every trace's ticks at once.
    audience: Arc<()>,
    /// Whether more processes may come, even when there is none.
    is_open_ended: bool,
    /// Whether a trace has been detached, whose last changes someone may be waiting for.
    has_detached: bool,
    kernel: Arc<Kernel>,
}

impl EventLoop {
    pub(super) fn new(kernel: Arc<Kernel>, settings: Settings) -> Result<Self> {
        let (mailbox, messages) = Mailbox::new()?;
        let reads_runtimes = !settings.debug.contains(DebugSwitches::NO_VMSTRUCTS);
        let interests = Interests {
            names_only: false,
            variable_prefixes: if reads_runtimes { variable_prefixes() } else { Vec::new() },
            declarations: settings.declarations.clone(),
        };
        let modules = Arc::new(ModuleCache::new(Arc::clone(kernel.pages()), interests)?);
        Ok(Self {
            collector: Collector::new(Arc::clone(&kernel), time::tick_of(time::now()))?,
            family: FamilyEdge::new(
                Arc::clone(&kernel),
                Arc::clone(&modules),
                settings,
                mailbox.clone(),
            ),
            seats: Seats::default(),
            workers: Workers::new(mailbox.clone())?,
            housekeeping: Housekeeping::new(Arc::clone(&kernel), modules),
            mailbox,
            messages,
            wall_clock: WallClock::new(),
            next_step: Instant::now() + STEP,
            next_drain: Instant::now(),
            audience: Arc::default(),
            is_open_ended: false,
            has_detached: false,
            kernel,
        })
    }

    pub(super) fn mailbox(&self) -> &Mailbox {
        &self.mailbox
    }

    pub(super) fn audience(&self) -> Weak<()> {
        Arc::downgrade(&self.audience)
    }

    pub(super) fn number_traces_from(&mut self, first: TraceId) {
        self.family.number_traces_from(first);
    }

    /// Keeps the loop going when there is no process, until it is told to stop.
    pub(super) fn stay_open(&mut self) {
        self.is_open_ended = true;
    }

    pub(super) fn expect_launch(&mut self, policy: Policy) {
        self.family.expect_launch(policy);
    }

    pub(super) fn broadcast(&mut self, input: impl Fn() -> Input) {
        self.seats.broadcast(input);
    }

    /// Runs until every trace has had its last turn. That is once all processes have ended, `deadline`
    /// has passed, or the loop has been told to stop.
    pub(super) fn run(
        &mut self,
        mut ticks: Ticks,
        queries: &Receiver<Sender<()>>,
        deadline: Option<Instant>,
    ) -> Result<()> {
        let outcome = self.turn_until_done(&mut ticks, queries, deadline);
        ticks.finish(self.collector.tick());
        outcome
    }

    fn turn_until_done(
        &mut self,
        ticks: &mut Ticks,
        queries: &Receiver<Sender<()>>,
        deadline: Option<Instant>,
    ) -> Result<()> {
        let mut stopped_at = None;
        loop {
            let is_over = deadline.is_some_and(|deadline| Instant::now() >= deadline)
                || self.family.family().pids().next().is_none() && !self.is_open_ended;
            if is_over && !self.family.family().is_stopping() {
                self.tell_family(FamilyEvent::Stop);
                ticks.want_turn();
            }
            if self.family.family().is_stopping() {
                if self.seats.count() == 0 {
                    return Ok(());
                }
                ensure!(
                    stopped_at.get_or_insert_with(Instant::now).elapsed() < STOP_PATIENCE,
                    "gave up waiting for {} traces to end, so their last changes are lost. Reading \
                     a traced process's files or memory may be hanging, as on an unresponsive \
                     network file system",
                    self.seats.count()
                );
            }
            let alarm = Instant::now() + ticks.until_turn(self.collector.tick());
            self.round(
                deadline.filter(|_| !is_over).map_or(alarm, |deadline| deadline.min(alarm)),
                Some(ticks),
            )?;
            queries.try_iter().for_each(|query| ticks.add_query(query));
            if std::mem::take(&mut self.has_detached) {
                ticks.want_turn();
            }
            if ticks.until_turn(self.collector.tick()).is_zero() {
                let next = time::tick_of(time::now()).max(self.collector.tick());
                self.turn(next, ticks)?;
            }
            if !ticks.pass_on(self.seats.answered(), self.collector.tick(), Instant::now()) {
                return Ok(());
            }
        }
    }

    /// Hands out the work that is due, waits no longer than until `alarm`, and takes in what has
    /// happened. Before [`Self::run`] there are no `ticks`, and no turns.
    pub(super) fn round(&mut self, alarm: Instant, mut ticks: Option<&mut Ticks>) -> Result<()> {
        let now = Instant::now();
        let step = (now >= self.next_step).then_some(now);
        self.next_step = step.map_or(self.next_step, |now| now + STEP);
        self.seats.dispatch(&self.workers, step);
        let alarms = [self.workers.supervise(now), self.family.next_alarm(now)];
        self.wait(alarms.into_iter().flatten().fold(alarm.min(self.next_step), Instant::min))?;
        sleep(self.next_drain.saturating_duration_since(Instant::now()));

        if let Some(ticks) = &mut ticks
            && let Some(milliseconds) = self.wall_clock.step()
        {
            self.restart_after_clock_step(milliseconds, ticks)?;
        }
        // A message may rely on an earlier event: a hold on its exec, or a cleaning on the last fork
        // before it. So the messages are taken first, and are handled after the events.
        let messages: Vec<_> = self.messages.try_iter().collect();
        self.drain()?;
        for message in messages {
            self.on_message(message, ticks.as_deref_mut())?;
        }
        let now = Instant::now();
        if self.family.next_alarm(now).is_some_and(|alarm| alarm <= now) {
            self.tell_family(FamilyEvent::Alarm);
        }
        Ok(())
    }

    fn wait(&self, alarm: Instant) -> Result<()> {
        // The timeout counts whole milliseconds, and is rounded up so that the loop never spins.
        let timeout = alarm.saturating_duration_since(Instant::now()) + Duration::from_micros(999);
        let fds = [self.collector.events_fd(), self.mailbox.bell()];
        let mut fds = fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        match poll(&mut fds, PollTimeout::try_from(timeout)?) {
            Ok(_) | Err(Errno::EINTR) if fds[1].any() == Some(true) => self.mailbox.silence(),
            Ok(_) | Err(Errno::EINTR) => {}
            Err(error) => return Err(error).context("cannot wait for events"),
        }
        Ok(())
    }

    fn tell_family(&mut self, event: FamilyEvent) {
        self.family.on(event, Loan::new(&mut self.seats, &self.workers, self.collector.tick()));
    }

    /// Empties the ring. This is the only place where events are read.
    fn drain(&mut self) -> Result<()> {
        let has_lost_events = self.collector.has_lost_life_events();
        for event in self.collector.take_events() {
            match event {
                Event::Trace(id, event) => {
                    if matches!(event, TraceEvent::Stack(..)) {
                        self.housekeeping.count_stack();
                        self.next_drain = Instant::now() + STACK_BATCH;
                    }
                    self.seats.post(id, Input::Event(event));
                }
                Event::Process(pid, LifeEvent::Forked { parent, shares_memory }) => {
                    self.tell_family(FamilyEvent::Forked { pid, parent, shares_memory })
                }
                Event::Process(pid, LifeEvent::Ended(reason)) => {
                    self.tell_family(FamilyEvent::Ended { pid, reason })
                }
                Event::Process(pid, LifeEvent::LinkThreadExited) => {
                    let trace = self.family.family().trace_of(pid);
                    trace
                        .into_iter()
                        .for_each(|trace| self.seats.post(trace, Input::LinkThreadExited));
                }
            }
        }
        if has_lost_events {
            // The children come first, while their ancestors are still known.
            let followed = self.kernel.followed().context("cannot read the kernel's maps")?;
            self.tell_family(FamilyEvent::Recounted(followed));
            for (pid, reason) in self.seats.unreported_ends() {
                self.tell_family(FamilyEvent::Ended { pid, reason });
            }
        }
        Ok(())
    }

    /// Empties the ring of all that was sent before now. An event that another CPU is still writing
    /// hides those behind it, so this may have to wait for a grace period.
    fn drain_all(&mut self) -> Result<()> {
        self.drain()?;
        if is_readable(self.collector.events_fd()) {
            self.kernel.wait_for_programs()?;
            self.drain()?;
        }
        Ok(())
    }

    fn on_message(&mut self, message: Message, ticks: Option<&mut Ticks>) -> Result<()> {
        match message {
            Message::Trace(pid, policy, reply) => {
                let request = self.family.new_request(reply);
                self.tell_family(FamilyEvent::Asked { request, pid, policy });
            }
            Message::Release(pid, scope, reply) => {
                let request = self.family.new_request(reply);
                self.tell_family(FamilyEvent::Released { request, pid, scope });
            }
            Message::Hold(hold) => {
                if self.family.is_early(&hold) {
                    self.drain_all()?;
                }
                let loan = Loan::new(&mut self.seats, &self.workers, self.collector.tick());
                self.family.on_hold(hold, loan);
            }
            Message::Family(event) => {
                self.has_detached |= matches!(event, FamilyEvent::Stop);
                self.tell_family(event);
            }
            Message::AllocatorStacks(id, stacks) => {
                self.seats.post(id, Input::AllocatorStacks(stacks))
            }
            Message::Survey(id, answer) => self.seats.post(id, Input::Survey(answer)),
            Message::Returned(visit) => self.on_return(visit, ticks),
            Message::Tidied(freed) => {
                self.housekeeping.on_finished(freed.context("cannot sweep the kernel's maps")?)
            }
            Message::WorkerPanicked => {
                bail!("a worker of the tracer has failed. This is a bug in memtrace")
            }
        }
        Ok(())
    }

    fn on_return(&mut self, visit: Visit, mut ticks: Option<&mut Ticks>) {
        let id = visit.id;
        let Some((pid, reports, dead_blocks)) = self.seats.take_back(visit) else { return };
        self.housekeeping.count_dead_blocks(dead_blocks);
        for report in reports {
            match report {
                Report::Attached { name, has_gate } => {
                    if has_gate {
                        self.family.expect_gates();
                    }
                    tracing::info!("tracing pid {pid} ({})", printable(&name));
                    self.tell_family(FamilyEvent::Attached(id));
                }
                Report::AttachFailed(failure) => {
                    self.tell_family(FamilyEvent::AttachFailed(id, failure))
                }
                Report::LetGo => {
                    self.tell_family(FamilyEvent::LetGo(id));
                    self.has_detached |= self.family.family().awaits_end_of(id);
                }
                Report::Update(_, update) => ticks
                    .iter_mut()
                    .zip([update])
                    .for_each(|(ticks, update)| ticks.add_update(*update, Instant::now())),
                Report::Breakpoints(_) => {}
            }
        }
    }

    /// Has the programs fill `next`, and gives each trace what they have gathered for it until now.
    fn turn(&mut self, next: Tick, ticks: &mut Ticks) -> Result<()> {
        let (tick, began) = (self.collector.tick(), Instant::now());
        let ends_second = ticks.until_second_ends(tick).is_zero();
        // The kernel reports an exit before the pidfd shows it. So a process that is dead now, and is
        // still a member after the drain, has exited without a report.
        let checks_all = self.seats.count() < CROWD || ends_second && tick.is_multiple_of(4);
        let dead = if checks_all { self.family.dead() } else { Vec::new() };
        self.seats.note_code();
        let gathered = self.collector.turn_over(next).context("cannot read the kernel's maps")?;
        let finished = Instant::now();
        // A stack that these changes use must reach its trace before they do.
        self.drain_all()?;
        for pid in dead {
            if self.family.is_dead(pid) {
                self.tell_family(FamilyEvent::Vanished(pid));
            }
        }
        let capacity =
            ends_second.then(|| self.housekeeping.capacity(&self.seats, self.is_open_ended));
        let occasion = if Arc::strong_count(&self.audience) > 1 {
            Occasion::Alarm
        } else if ticks.is_turn_wanted() || tick.is_multiple_of(ROLL_CALL_SECONDS) {
            Occasion::RollCall
        } else {
            Occasion::Routine
        };
        let number = ticks.open_turn(tick, ends_second, began);
        let (next, skips) = (self.collector.clock(), self.kernel.take_skips());
        let turn = Turn { number, tick, next, began, finished, capacity, skips };
        self.seats.post_turn(turn, occasion, gathered);
        if ends_second && !self.family.family().is_stopping() {
            // The visit for this turn serves as a step too, which saves each quiet trace one visit.
            self.next_step = began + STEP;
            self.housekeeping.start(&self.seats, &self.workers);
        }
        Ok(())
    }

    /// Ends every trace at the time that the clock showed before it was set, and begins another.
    fn restart_after_clock_step(&mut self, milliseconds: i64, ticks: &mut Ticks) -> Result<()> {
        self.seats.broadcast(|| Input::Warn(Notice::ClockStepped { milliseconds }));
        let tick = self.collector.tick();
        let end_ms = time::now()
            .saturating_add_signed(-milliseconds)
            .clamp(start_of(tick), start_of(tick + 1));
        self.family.on(
            FamilyEvent::ClockStepped,
            Loan { end_ms, ..Loan::new(&mut self.seats, &self.workers, tick) },
        );
        self.turn(time::tick_of(time::now()), ticks)
    }

    /// Takes every probe off, and lets every held process go. Returns the processes that may still
    /// have a gate.
    pub(super) fn shut_down(mut self) -> Vec<Process> {
        self.seats.slots().for_each(|slot| slot.stop());
        // The last children may have inherited a gate. If they cannot be read, the others are cleaned anyway.
        let _ = self.drain();
        drop((self.seats, self.workers, self.messages));
        self.family.into_gated()
    }
}
