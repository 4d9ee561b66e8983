//! What other threads tell the surveyor, and what they get from it.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;
use std::{io, thread};

use memtrace_common::ledger::StackHash;
use memtrace_profile::record::{StackId, SurveyUpdate, Update};
use memtrace_profile::survey::{Kind, Part, Subject, Survey};
use memtrace_profile::trace::{End, EndReason, Levels, Pod, Trace, TraceId};

use super::rounds::Rounds;
use crate::kernel::Kernel;
use crate::model::{Pid, Surveyed, TraceFacts};
use crate::survey::acquaintance::Traced;
use crate::survey::heap::Sample;
use crate::survey::unit::Unit;
use crate::target::{Cgroup, MemoryCgroup, Process};

/// Asks a trace for what a survey needs of it. There is no answer once the trace has ended.
pub(crate) type AskTrace = dyn Fn(TraceId) -> Option<TraceFacts> + Send + Sync;

#[derive(Clone)]
pub struct Surveyor {
    desk: Arc<Desk>,
    kernel: Weak<Kernel>,
    thread: thread::Thread,
}

/// Keeps the cgroup of one process surveyed, for as long as this is kept.
pub struct Watch(Arc<Watcher>);

pub(super) struct Watcher {
    pub(super) pid: Pid,
    pub(super) unit: Unit,
    pub(super) beside_bytes: AtomicU64,
}

/// What the threads share.
pub(super) struct Desk {
    ask_trace: Box<AskTrace>,
    papers: Mutex<Papers>,
}

/// A live trace, as of its last tick.
pub(super) struct LastTick {
    pub(super) trace: Trace,
    pub(super) levels: Levels,
}

#[derive(Default)]
struct Papers {
    traces: BTreeMap<TraceId, Arc<LastTick>>,
    watchers: HashMap<MemoryCgroup, Vec<Weak<Watcher>>>,
    /// The surveys that wait for the next tick, and what they have cost each trace.
    finished: Vec<SurveyUpdate>,
    costs: HashMap<TraceId, Duration>,
    /// The totals of each trace's first census, and of its last.
    growths: HashMap<TraceId, [Surveyed; 2]>,
    questions: Vec<Question>,
}

/// The stacks of a trace whose numbers a scan is waiting for.
type Question = (TraceId, Vec<StackHash>, Sender<Vec<Option<StackId>>>);

impl Surveyor {
    pub(crate) fn start(ask_trace: Box<AskTrace>, kernel: Weak<Kernel>) -> io::Result<Self> {
        let desk = Arc::new(Desk { ask_trace, papers: Mutex::default() });
        let (shared, mut rounds) = (Arc::downgrade(&desk), Rounds::default());
        // Nobody waits for this thread, since a process that is stuck can hold up a read of its mappings.
        let spawned = thread::Builder::new().name("surveyor".into()).spawn(move || {
            while let Some(pause) = shared.upgrade().map(|desk| rounds.run(&desk)) {
                thread::park_timeout(pause);
            }
        })?;
        Ok(Self { desk, kernel, thread: spawned.thread().clone() })
    }

    /// Learns of the traces from a tick, and returns the surveys that have been taken since the last.
    pub(crate) fn exchange(&self, updates: &mut [Update]) -> Vec<SurveyUpdate> {
        let papers = &mut *self.desk.lock();
        let mut surveys = std::mem::take(&mut papers.finished);
        for update in updates {
            let (trace, Some(point)) = (&update.trace, &mut update.point) else { continue };
            point.flows.overhead_ns +=
                papers.costs.remove(&trace.id).unwrap_or_default().as_nanos() as u64;
            match trace.end {
                None => {
                    let tick = LastTick { trace: trace.clone(), levels: point.levels.clone() };
                    papers.traces.insert(trace.id, Arc::new(tick));
                }
                Some(end) => {
                    papers.traces.remove(&trace.id);
                    papers.growths.remove(&trace.id);
                    // A survey that came as late as an exec may be of the new program.
                    if end.reason == EndReason::Exec {
                        surveys.retain(|update| update.subject.trace != Some(trace.id));
                    }
                }
            }
        }
        // A round that follows a tick finds its figures fresh, and a new trace at once.
        self.thread.unpark();
        surveys
    }

    pub(crate) fn growth_of(&self, id: TraceId) -> Surveyed {
        let Some(&[first, last]) = self.desk.lock().growths.get(&id) else {
            return Surveyed::default();
        };
        let growth = last.growth.saturating_sub(first.growth);
        Surveyed { growth, elsewhere: last.elsewhere.saturating_sub(first.elsewhere).min(growth) }
    }

    /// Has the container or the service of a process surveyed, whether or not the process is traced.
    pub fn watch(&self, process: &Process, cgroup: &Cgroup, pod: Option<Pod>) -> Option<Watch> {
        self.desk.watch(process, cgroup, pod)
    }

    /// What the trace of a process, if it has one, adds to a survey.
    pub fn traced(&self, pid: Pid) -> Option<Traced> {
        let tick = self.desk.traces().into_values().find(|tick| tick.trace.pid == pid.0)?;
        let LastTick { trace, levels } = &*tick;
        let mappings = self.desk.ask_trace(trace.id)?.mappings;
        Some(Traced { id: trace.id, heap_bytes: levels.heap_bytes, mappings })
    }

    /// Calls `visit` with each block that a trace has recorded, and has not seen freed.
    pub fn each_sample(&self, id: TraceId, visit: &mut dyn FnMut(Sample)) {
        let Some(kernel) = self.kernel.upgrade() else { return };
        let read = kernel.blocks().each_of(id, |address, block| {
            visit(Sample::new(address.0, block.stack, block.born, block.weight));
        });
        if let Err(error) = read {
            tracing::warn!("a scan cannot read the blocks of trace {id}: {error}");
        }
    }

    /// Asks under which numbers the store has these stacks. The answer comes once the next tick is stored.
    pub fn ask_for_stacks(
        &self,
        id: TraceId,
        stacks: &[StackHash],
    ) -> Receiver<Vec<Option<StackId>>> {
        let (reply, answer) = mpsc::channel();
        self.desk.lock().questions.push((id, stacks.to_vec(), reply));
        answer
    }

    pub(crate) fn answer_for_stacks(
        &self,
        number_of: impl Fn(TraceId, StackHash) -> Option<StackId>,
    ) {
        let questions = std::mem::take(&mut self.desk.lock().questions);
        for (id, stacks, reply) in questions {
            // The asker may have stopped waiting.
            let _ = reply.send(stacks.into_iter().map(|stack| number_of(id, stack)).collect());
        }
    }

    /// Has a survey that was taken on request stored with the next tick.
    pub fn keep(&self, subject: Subject, survey: Survey) {
        let subject = match subject.trace.and_then(|id| self.desk.traces().remove(&id)) {
            Some(tick) => Subject { cgroup: subject.cgroup, ..Subject::of_trace(&tick.trace) },
            // Nobody will notice the end of a process that has no trace, and only what has ended can expire.
            None => {
                let end = End { at_ms: survey.at_ms, reason: EndReason::Detached };
                Subject { trace: None, end: Some(end), ..subject }
            }
        };
        self.desk.hand_in(SurveyUpdate { subject, survey: Some(survey) }, Duration::ZERO);
    }
}

fn totals(survey: &Survey) -> Surveyed {
    const ELSEWHERE: [Kind; 7] = [
        Kind::MallocFree,
        Kind::ThreadStacks,
        Kind::PythonArenas,
        Kind::JavaHeap,
        Kind::GoHeap,
        Kind::Files,
        Kind::Mapped,
    ];
    let is_elsewhere =
        |part: &&Part| ELSEWHERE.contains(&part.kind) && part.name != Part::TRACED_MAPPINGS;
    let leaves = || {
        survey.root.all().filter(|part| part.parts.is_empty() && part.kind != Kind::SharedMemory)
    };
    Surveyed {
        growth: leaves().map(Part::held_bytes).sum(),
        elsewhere: leaves().filter(is_elsewhere).map(Part::held_bytes).sum(),
    }
}

impl Watch {
    /// What the cgroup holds that the kernel cannot reclaim, and that is no process's own memory. This
    /// stays 0 for a cgroup that the process shares with strangers.
    pub fn beside_bytes(&self) -> u64 {
        self.0.beside_bytes.load(SeqCst)
    }

    pub fn pod(&self) -> Option<&Pod> {
        self.0.unit.pod.as_ref()
    }

    pub(super) fn cgroup(&self) -> &MemoryCgroup {
        &self.0.unit.cgroup
    }
}

impl Desk {
    fn lock(&self) -> MutexGuard<'_, Papers> {
        self.papers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn watch(
        &self,
        process: &Process,
        cgroup: &Cgroup,
        pod: Option<Pod>,
    ) -> Option<Watch> {
        let unit = Unit { pod, ..Unit::of(process, cgroup)? };
        let watcher =
            Arc::new(Watcher { pid: process.pid(), unit, beside_bytes: AtomicU64::new(0) });
        self.lock()
            .watchers
            .entry(watcher.unit.cgroup.clone())
            .or_default()
            .push(Arc::downgrade(&watcher));
        Some(Watch(watcher))
    }

    pub(super) fn traces(&self) -> BTreeMap<TraceId, Arc<LastTick>> {
        self.lock().traces.clone()
    }

    pub(super) fn ask_trace(&self, id: TraceId) -> Option<TraceFacts> {
        (self.ask_trace)(id)
    }

    /// The watchers of each cgroup that has any.
    pub(super) fn watchers(&self) -> HashMap<MemoryCgroup, Vec<Arc<Watcher>>> {
        let all = &mut self.lock().watchers;
        let mut alive = HashMap::with_capacity(all.len());
        all.retain(|cgroup, watchers| {
            let kept: Vec<Arc<Watcher>> = watchers.iter().filter_map(Weak::upgrade).collect();
            watchers.retain(|watcher| watcher.strong_count() > 0);
            alive.extend((!kept.is_empty()).then(|| (cgroup.clone(), kept)));
            !watchers.is_empty()
        });
        alive
    }

    pub(super) fn hand_in(&self, update: SurveyUpdate, cost: Duration) {
        let papers = &mut *self.lock();
        if let Some(id) = update.subject.trace {
            if !papers.traces.contains_key(&id) {
                return;
            }
            *papers.costs.entry(id).or_default() += cost;
            if let Some(totals) = update.survey.as_ref().filter(|it| it.has_census()).map(totals) {
                papers.growths.entry(id).or_insert([totals; 2])[1] = totals;
            }
        }
        papers.finished.push(update);
    }
}
