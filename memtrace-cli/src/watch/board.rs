//! What each process and stack holds now: a profile, with every tick since then applied to it.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use memtrace_api::v1;
use memtrace_profile::Source;
use memtrace_profile::profile::{Frame, TRUNCATED};
use memtrace_profile::query::{At, Filter, Selection};
use memtrace_profile::record::{Account, Change};
use memtrace_profile::time::{self, Tick, Time, start_of, tick_of};
use memtrace_profile::trace::{Point, Trace, TraceId};

/// A process that has ended stays in view for so many seconds.
const LINGER: u32 = 10;

/// Outermost first.
pub(super) type Names = Arc<[String]>;

#[derive(Clone, Copy, Default)]
pub(super) struct Figures {
    pub(super) value: i64,
    /// In the last second.
    pub(super) change: i64,
    /// Since watching began.
    pub(super) growth: i64,
    pending: i64,
}

#[derive(Default)]
pub(super) struct Process {
    pub(super) trace: Trace,
    pub(super) point: Point,
    pub(super) stacks: HashMap<Names, Figures>,
    /// `None` for a stack that the selection leaves out.
    names: HashMap<u32, Option<Names>>,
    /// The second that is arriving.
    second: Option<Point>,
    /// False while the stream alone would not give its figures.
    is_seeded: bool,
}

pub(super) struct Board {
    pub(super) selection: Selection,
    pub(super) processes: BTreeMap<TraceId, Process>,
    frames: Vec<String>,
    since: Tick,
}

impl Process {
    pub(super) fn total(&self) -> Figures {
        self.stacks.values().fold(Figures::default(), |sum, figures| Figures {
            value: sum.value + figures.value,
            change: sum.change + figures.change,
            growth: sum.growth + figures.growth,
            pending: 0,
        })
    }

    fn close_second(&mut self) {
        self.point = self.second.take().unwrap_or_default();
        for figures in self.stacks.values_mut() {
            figures.change = std::mem::take(&mut figures.pending);
            figures.value += figures.change;
            figures.growth += figures.change;
        }
    }

    /// Takes the values as of the end of the last second from the daemon's history.
    fn seed(&mut self, selection: &Selection, source: &dyn Source) {
        let mut selection = selection.clone();
        selection.query.filter = Filter { trace: Some(self.trace.id), ..Filter::default() };
        selection.query.at = Some(At::Time(Time::Absolute(start_of(self.point.end))));
        self.is_seeded = true;
        // A process with no visible heap has no profile, and its row still shows its memory.
        let Ok(profile) = selection.profile(source) else { return };
        self.stacks.values_mut().for_each(|figures| figures.value = 0);
        for sample in &profile.samples {
            self.stacks.entry(profile.names_of(sample).into()).or_default().value +=
                sample.value as i64;
        }
    }
}

impl Board {
    pub(super) fn new(mut selection: Selection) -> Self {
        // The window's start stays where it was when watching began.
        let since = selection.query.since.map(|since| since.counted_from(time::now()));
        selection.query.since = since.map(Time::Absolute);
        Self {
            selection,
            processes: BTreeMap::new(),
            frames: Vec::new(),
            since: since.map_or(Tick::MIN, tick_of),
        }
    }

    pub(super) fn lock(board: &Mutex<Self>) -> MutexGuard<'_, Self> {
        board.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A second may come in several messages, and is complete when the next begins.
    pub(super) fn apply(
        &mut self,
        tick: v1::Tick,
        source: &dyn Source,
        mut on_second: impl FnMut(&Self, TraceId),
    ) {
        self.frames
            .extend(tick.frames.into_iter().map(|frame| Frame::from(frame).name().into_owned()));
        if tick.missed > 0 {
            self.processes.values_mut().for_each(|process| process.is_seeded = false);
        }
        let trace = Trace::from(tick.trace.unwrap_or_default());
        let id = trace.id;
        if let Some(point) = tick.point.map(Point::from) {
            let is_over = |process: &Process| {
                process.second.as_ref().is_some_and(|second| second.start < point.start)
            };
            let over = self.processes.iter().filter(|(other, process)| {
                (**other == id || !process.trace.is_live()) && is_over(process)
            });
            for id in over.map(|(&id, _)| id).collect::<Vec<_>>() {
                let process = self.processes.entry(id).or_default();
                process.close_second();
                if !process.is_seeded {
                    process.seed(&self.selection, source);
                }
                on_second(self, id);
            }
            self.processes.retain(|_, process| {
                process.trace.is_live()
                    || process.second.is_some()
                    || process.point.end + LINGER > point.start
            });
            match &mut self.processes.entry(id).or_default().second {
                Some(second) => second.extend(&point),
                second => *second = Some(point),
            }
        }
        let process = self.processes.entry(id).or_default();
        process.trace = trace;
        for stack in tick.stacks {
            let names =
                stack.frames.iter().filter_map(|&frame| self.frames.get(frame as usize).cloned());
            let cut = (stack.cut() != v1::Cut::Whole).then(|| TRUNCATED.to_owned());
            let names: Names = cut.into_iter().chain(names).collect();
            process.names.insert(stack.id, Some(names).filter(|names| self.selection.keeps(names)));
        }
        let metric = self.selection.query.metric;
        for (account, Change { stack, born, allocated, freed }) in
            tick.changes.into_iter().map(<(Account, Change)>::from)
        {
            let names = process.names.get(&stack.0).cloned().flatten();
            let Some(names) = names.filter(|_| account == metric.account() && born >= self.since)
            else {
                continue;
            };
            let [more, less] = [allocated, freed].map(|weight| metric.unit().of(weight) as i64);
            process.stacks.entry(names).or_default().pending +=
                if metric.is_outstanding() { more - less } else { more };
        }
    }

    /// For the last seconds, once the stream has ended.
    pub(super) fn close(&mut self) -> Vec<TraceId> {
        let open = self.processes.iter_mut().filter(|(_, process)| process.second.is_some());
        open.map(|(&id, process)| {
            process.close_second();
            id
        })
        .collect()
    }
}
