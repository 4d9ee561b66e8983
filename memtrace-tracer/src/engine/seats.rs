//! The loop's side of each trace: where the trace is, and what is waiting for it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use memtrace_profile::time::UnixMs;
use memtrace_profile::trace::{End, EndReason, TraceId};

use super::doze::{Activity, CROWD, Doze, Occasion};
use super::inbox::{Batch, Inbox};
use super::message::{Message, Visit};
use super::workers::Workers;
use crate::kernel::{Gathered, Totals, TraceSlot};
use crate::model::{AttachFailure, Pid};
use crate::trace::{Gathering, Input, Library, Report, Trace, Turn};

/// After this long a worker hands a trace back, so that its budget is checked and others get their turn.
const TIME_SLICE: Duration = Duration::from_millis(10);
/// With this many bytes waiting for a trace, the kernel holds back its events and counts them as lost.
const MAX_WAITING: usize = 64 << 20;
/// With this many waiting for all traces together, the limit for each is [`MIN_WAITING`].
const MAX_WAITING_IN_ALL: usize = 256 << 20;
const MIN_WAITING: usize = 1 << 20;

struct Seat {
    pid: Pid,
    slot: Arc<TraceSlot>,
    /// This is empty while a worker has the trace.
    trace: Option<Box<Trace>>,
    inbox: Inbox,
    doze: Doze,
    /// What the kernel was last told.
    is_congested: bool,
    is_ended: bool,
    /// The number of the last turn that the trace has answered. It has none while it is attaching, and
    /// no turn waits for it then.
    answered: Option<u64>,
    /// The serial number of the last mapping of code before the latest turn.
    code_mapped: u64,
    /// The libraries in which a child of the process would inherit breakpoints.
    breakpoints: Vec<Arc<Library>>,
}

#[derive(Default)]
pub(super) struct Seats {
    seats: BTreeMap<TraceId, Seat>,
    last_turn: u64,
    last_id: TraceId,
}

impl Seats {
    /// Seats a new trace, which `attach` makes on a worker.
    pub(super) fn add(
        &mut self,
        pid: Pid,
        slot: Arc<TraceSlot>,
        workers: &Workers,
        attach: impl FnOnce() -> Result<Trace, AttachFailure> + Send + 'static,
    ) {
        let (id, inbox) = (slot.id(), Inbox::default());
        let seat = Seat {
            pid,
            slot,
            trace: None,
            inbox,
            doze: Doze::default(),
            is_congested: false,
            is_ended: false,
            answered: None,
            code_mapped: 0,
            breakpoints: Vec::new(),
        };
        self.seats.insert(id, seat);
        self.last_id = id;
        workers.submit(move || match attach() {
            Ok(trace) => visit(id, Box::new(trace), Batch::default()),
            Err(failure) => {
                let reports = vec![Report::AttachFailed(failure)];
                Message::Returned(Visit { id, trace: None, reports, unread: Batch::default() })
            }
        });
    }

    pub(super) fn count(&self) -> usize {
        self.seats.len()
    }

    pub(super) fn has_had_any(&self) -> bool {
        self.last_id != TraceId::default()
    }

    /// No trace with a higher ID than this has been seated yet.
    pub(super) fn last_id(&self) -> TraceId {
        self.last_id
    }

    pub(super) fn slots(&self) -> impl Iterator<Item = &Arc<TraceSlot>> {
        self.seats.values().map(|seat| &seat.slot)
    }

    pub(super) fn breakpoints(&self, id: TraceId) -> Vec<Arc<Library>> {
        self.seats.get(&id).map(|seat| seat.breakpoints.clone()).unwrap_or_default()
    }

    /// An input for a trace that has gone is dropped.
    pub(super) fn post(&mut self, id: TraceId, input: Input) {
        self.seats.entry(id).and_modify(|seat| seat.inbox.push(input));
    }

    /// Posts an input to every trace that has not been told to end.
    pub(super) fn broadcast(&mut self, input: impl Fn() -> Input) {
        self.seats
            .values_mut()
            .filter(|seat| !seat.is_ended)
            .for_each(|seat| seat.inbox.push(input()));
    }

    /// Stops a trace's recording at once, however long the trace takes to hear of it.
    pub(super) fn end(&mut self, id: TraceId, reason: EndReason, at_ms: UnixMs) {
        if let Some(seat) = self.seats.get_mut(&id) {
            let (reason, now) = (seat.slot.unreported_end().unwrap_or(reason), Instant::now());
            seat.slot.stop();
            seat.is_ended = true;
            seat.inbox.push(Input::End(End { at_ms, reason }, now));
        }
    }

    /// The traces that have ended though the ring had no room to say so.
    pub(super) fn unreported_ends(&self) -> Vec<(Pid, EndReason)> {
        let live = self.seats.values().filter(|seat| !seat.is_ended);
        live.filter_map(|seat| Some((seat.pid, seat.slot.unreported_end()?))).collect()
    }

    /// Notes how much code each process has mapped, just before a turn begins.
    pub(super) fn note_code(&mut self) {
        self.seats.values_mut().for_each(|seat| seat.code_mapped = seat.slot.code_mapped());
    }

    /// `occasion` is what the turn is to a trace in a crowd that has no reason of its own to stay awake.
    pub(super) fn post_turn(&mut self, turn: Turn, occasion: Occasion, mut gathered: Gathered) {
        self.last_turn = turn.number;
        let may_doze = self.seats.len() >= CROWD && !turn.skips.any();
        for (id, seat) in &mut self.seats {
            let (changes, counters) =
                (gathered.remove(id).unwrap_or_default(), seat.slot.take_counters(turn.next));
            let is_untroubled = may_doze
                && !seat.is_ended
                && counters.losses.is_empty()
                && seat.trace.as_ref().is_some_and(|trace| trace.may_doze());
            let Totals { hits, cpu_samples: (cpu_samples, _), .. } = counters.totals;
            let is_deferred = seat.doze.on_turn(
                Activity { hits: hits.on_instructions(), cpu_samples },
                if is_untroubled { occasion } else { Occasion::Alarm },
            );
            let gathering =
                Gathering { changes, counters, is_deferred, code_mapped: seat.code_mapped };
            seat.inbox.push(Input::Turn(turn, Box::new(gathering)));
        }
    }

    /// The number of the last turn that every trace has answered.
    pub(super) fn answered(&self) -> u64 {
        self.seats.values().filter_map(|seat| seat.answered).min().unwrap_or(self.last_turn)
    }

    /// Sends each trace that has urgent input to a worker. At a `step`, those whose governor wants a
    /// reading go too.
    pub(super) fn dispatch(&mut self, workers: &Workers, step: Option<Instant>) {
        let in_all: usize = self.seats.values().map(|seat| seat.inbox.bytes()).sum();
        let limit = if in_all > MAX_WAITING_IN_ALL { MIN_WAITING } else { MAX_WAITING };
        for (&id, seat) in &mut self.seats {
            let is_congested = seat.inbox.bytes() > limit;
            if std::mem::replace(&mut seat.is_congested, is_congested) != is_congested {
                seat.slot.set_congested(is_congested);
            }
            let is_awake =
                || !seat.doze.goes_on(seat.slot.cpu_samples()) || seat.slot.needs_attention();
            let has_work = |trace: &mut Box<Trace>| {
                seat.inbox.is_urgent()
                    || step.is_some_and(|now| is_awake() && trace.wants_visit(now))
            };
            if let Some(trace) = seat.trace.take_if(has_work) {
                let batch = seat.inbox.take();
                workers.submit(move || visit(id, trace, batch));
            }
        }
    }

    /// Takes a trace back from a worker. Returns its process and its reports, and the number of
    /// blocks that it leaves in the kernel if it has gone.
    pub(super) fn take_back(
        &mut self,
        Visit { id, trace, reports, unread }: Visit,
    ) -> Option<(Pid, Vec<Report>, u64)> {
        let seat = self.seats.get_mut(&id)?;
        for report in &reports {
            match report {
                Report::Attached { .. } => seat.answered = Some(self.last_turn),
                Report::Update(turn, _) => seat.answered = seat.answered.max(Some(*turn)),
                Report::Breakpoints(libraries) => seat.breakpoints.clone_from(libraries),
                Report::AttachFailed(_) | Report::LetGo => {}
            }
        }
        seat.inbox.put_back(unread);
        let pid = seat.pid;
        seat.trace = trace;
        let gone = seat.trace.is_none().then(|| self.seats.remove(&id)).flatten();
        Some((pid, reports, gone.map_or(0, |seat| seat.slot.blocks())))
    }
}

/// Lets a trace handle its inputs for one slice of time. A trace that has finished is dropped here,
/// since that frees its tables.
fn visit(id: TraceId, mut trace: Box<Trace>, mut batch: Batch) -> Message {
    let mut deadline = None;
    let in_time = std::iter::from_fn(|| {
        let now = Instant::now();
        (now < *deadline.get_or_insert(now + TIME_SLICE)).then(|| batch.next())?
    });
    let reports = trace.handle(in_time);
    let trace = Some(trace).filter(|trace| !trace.is_finished());
    Message::Returned(Visit { id, trace, reports, unread: batch })
}
