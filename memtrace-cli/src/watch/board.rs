//! What each process and stack holds now: a profile, with every tick since then applied to it.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use memtrace_api::v1;
use memtrace_profile::Source;
use memtrace_profile::analysis::interpreter;
use memtrace_profile::profile::{Frame, TRUNCATED};
use memtrace_profile::query::{At, Filter, Selection};
use memtrace_profile::record::{Account, Change};
use memtrace_profile::time::{self, Tick, Time, start_of, tick_of};
use memtrace_profile::trace::{Point, Trace, TraceId};

/// A process that has ended stays in view for so many seconds.
const LINGER: u32 = 10;
/// A live trace has a message in every second. One that has none while this many seconds arrive has
/// ended in a tick that was missed.
const MAX_SILENT_SECONDS: u64 = 60;
/// The stream is not begun anew for the sake of fewer unused frames than this.
const SPARE_FRAMES: usize = 200_000;

/// The names of a stack's frames, outermost first.
pub(super) type Names = Arc<[String]>;

#[derive(Clone, Copy, Default)]
pub(super) struct Figures {
    pub(super) value: i64,
    /// How much the value changed in the last second.
    pub(super) change: i64,
    /// How much the value has changed since watching began.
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
    /// Whether ticks were missed. They may belong to the second after the one that is arriving, so the
    /// figures are then seeded at the end of both.
    has_gap: bool,
    /// How many of the board's frames came in this process's messages.
    frames_brought: usize,
    /// The board's `seconds_heard` at this process's last message.
    last_heard: u64,
}

pub(super) struct Board {
    pub(super) selection: Selection,
    pub(super) processes: BTreeMap<TraceId, Process>,
    /// The name of every frame that the stream has carried, by its number.
    frames: Vec<Frame>,
    /// The latest second that has begun to arrive, and how many have.
    latest: Tick,
    seconds_heard: u64,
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

    fn note_gap(&mut self) {
        (self.is_seeded, self.has_gap) = (false, true);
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
        self.is_seeded = !std::mem::take(&mut self.has_gap);
        // A process with no visible heap has no profile, and its row still shows its memory.
        let Ok(profile) = selection.shown_profile(source) else { return };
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
            latest: Tick::MIN,
            seconds_heard: 0,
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
        let frames_brought = tick.frames.len();
        self.frames.extend(tick.frames.into_iter().map(Frame::from));
        if tick.missed > 0 {
            self.processes.values_mut().for_each(Process::note_gap);
        }
        let trace = Trace::from(tick.trace.unwrap_or_default());
        let id = trace.id;
        if let Some(point) = tick.point.map(Point::from) {
            if point.start > self.latest {
                (self.latest, self.seconds_heard) = (point.start, self.seconds_heard + 1);
            }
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
                let is_current = process.trace.is_live()
                    || process.second.is_some()
                    || process.point.end + LINGER > point.start;
                is_current && self.seconds_heard - process.last_heard <= MAX_SILENT_SECONDS
            });
            match &mut self.processes.entry(id).or_default().second {
                Some(second) => second.extend(&point),
                second => *second = Some(point),
            }
        }
        let process = self.processes.entry(id).or_default();
        process.trace = trace;
        process.last_heard = self.seconds_heard;
        process.frames_brought += frames_brought;
        for mut stack in tick.stacks {
            let is_kept = self.selection.keeps(&names_of(&stack, &self.frames));
            if !self.selection.shows_interpreter {
                interpreter::fold_stack(&mut stack.frames, &self.frames);
            }
            process.names.insert(stack.id, is_kept.then(|| names_of(&stack, &self.frames)));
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

    /// Whether most of the frames came with processes that have gone.
    ///
    /// A later stack may use any frame that the stream has ever carried, so none can be dropped while
    /// the stream lasts. The way to be rid of them is to begin a new stream.
    pub(super) fn needs_new_stream(&self) -> bool {
        self.frames.len() > SPARE_FRAMES && {
            let in_use: usize = self.processes.values().map(|process| process.frames_brought).sum();
            self.frames.len() - in_use > SPARE_FRAMES.max(in_use)
        }
    }

    /// Forgets the frames and stacks of the old stream, since the new one numbers its own from 0.
    pub(super) fn begin_new_stream(&mut self) {
        self.frames = Vec::new();
        for process in self.processes.values_mut() {
            process.names.clear();
            process.frames_brought = 0;
            process.note_gap();
        }
    }

    /// Completes the seconds that were still arriving when the stream ended, and returns their traces.
    pub(super) fn close(&mut self) -> Vec<TraceId> {
        let open = self.processes.iter_mut().filter(|(_, process)| process.second.is_some());
        open.map(|(&id, process)| {
            process.close_second();
            id
        })
        .collect()
    }
}

fn names_of(stack: &v1::Stack, frames: &[Frame]) -> Names {
    let names = stack
        .frames
        .iter()
        .filter_map(|&index| Some(frames.get(index as usize)?.name().into_owned()));
    let cut = (stack.cut() != v1::Cut::Whole).then(|| TRUNCATED.to_owned());
    cut.into_iter().chain(names).collect()
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use memtrace_profile::profile::Profile;
    use memtrace_profile::query::Query;
    use memtrace_profile::trace::{Summary, Timeline};
    use memtrace_profile::{Error, Result};

    use super::*;

    /// A daemon that has nothing to seed the figures with, so that they come from the stream alone.
    struct NoHistory;

    fn nothing<T>() -> Result<T> {
        Err(Error::NotCovered(String::new()))
    }

    impl Source for NoHistory {
        fn status(&self, _: &Filter) -> Result<Vec<Summary>> {
            nothing()
        }
        fn profile(&self, _: &Query) -> Result<Profile> {
            nothing()
        }
        fn heap_profiles(&self, _: &Query) -> Result<Vec<Profile>> {
            nothing()
        }
        fn timelines(&self, _: &Query) -> Result<Vec<Timeline>> {
            nothing()
        }
        fn surveys(
            &self,
            _: &memtrace_profile::query::SurveyQuery,
        ) -> Result<Vec<memtrace_profile::survey::Series>> {
            nothing()
        }
        fn recording(&self, _: &Query) -> Result<File> {
            nothing()
        }
    }

    /// One second of a live trace, which brings `frames` frames that are all named `function`.
    fn message(trace: u32, second: u32, frames: usize, function: &str) -> v1::Tick {
        v1::Tick {
            trace: Some(v1::Trace { id: trace, ..v1::Trace::default() }),
            point: Some(v1::Point { start: second, end: second + 1, ..v1::Point::default() }),
            frames: vec![
                v1::Frame { function: Some(function.to_owned()), ..v1::Frame::default() };
                frames
            ],
            ..v1::Tick::default()
        }
    }

    #[test]
    fn a_trace_that_falls_silent_is_dropped_and_its_frames_go_with_the_stream() {
        let mut board = Board::new(Selection::default());
        board.apply(message(1, 1, SPARE_FRAMES + 1, "old"), &NoHistory, |_, _| {});
        assert!(!board.needs_new_stream());
        for second in 1..100 {
            board.apply(message(2, second, 0, ""), &NoHistory, |_, _| {});
        }
        assert_eq!(board.processes.keys().collect::<Vec<_>>(), [&TraceId(2)]);
        assert!(board.needs_new_stream());

        board.begin_new_stream();
        let first = v1::Tick {
            stacks: vec![v1::Stack::new(0, vec![0], None)],
            changes: vec![v1::Change { allocated_bytes: 8, ..v1::Change::default() }],
            ..message(2, 100, 1, "new")
        };
        board.apply(first, &NoHistory, |_, _| {});
        board.close();
        assert_eq!(board.processes[&TraceId(2)].stacks[&["new".to_owned()][..]].value, 8);
        assert!(!board.needs_new_stream());
    }

    #[test]
    fn a_client_that_was_suspended_keeps_the_traces_that_still_live() {
        let mut board = Board::new(Selection::default());
        for (trace, second) in [(1, 1), (2, 1), (1, 5000)] {
            board.apply(message(trace, second, 0, ""), &NoHistory, |_, _| {});
        }
        assert_eq!(board.processes.len(), 2);
    }
}
