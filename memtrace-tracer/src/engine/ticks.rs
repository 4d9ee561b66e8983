//! Decides when the maps are turned over, and gathers the traces' answers into ticks for naming.

use std::collections::VecDeque;
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::time::{Duration, Instant};

use memtrace_profile::time::{self, Tick, start_of};

use crate::model::{RawTick, RawUpdate};

/// How many ticks naming and storing may fall behind before the loop waits for them. The kernel's
/// maps then fill, and what is lost is counted.
const MAX_BACKLOG: usize = 120;
/// The updates of the other traces wait this long for a trace that is behind.
const PATIENCE: Duration = Duration::from_millis(250);
/// A turn comes at least this often, also while a clock that was set back a little catches up.
const LONGEST_TICK: Duration = Duration::from_millis(1500);

/// A turn that some trace has not answered yet.
struct OpenTurn {
    number: u64,
    tick: Tick,
    queries: Vec<Sender<()>>,
}

pub(super) struct Ticks {
    naming: SyncSender<RawTick>,
    open: VecDeque<OpenTurn>,
    turns: u64,
    /// The updates that have not been passed on yet, and the instant by which they will be.
    updates: Vec<RawUpdate>,
    deadline: Option<Instant>,
    /// The queries that wait for the next turn.
    queries: Vec<Sender<()>>,
    is_turn_wanted: bool,
    last_second: Instant,
}

impl Ticks {
    pub(super) fn new() -> (Self, Receiver<RawTick>) {
        let (naming, backlog) = mpsc::sync_channel(MAX_BACKLOG);
        let ticks = Self {
            naming,
            open: VecDeque::new(),
            turns: 0,
            updates: Vec::new(),
            deadline: None,
            queries: Vec::new(),
            is_turn_wanted: false,
            last_second: Instant::now(),
        };
        (ticks, backlog)
    }

    /// Asks for a turn now, without waiting for the end of the second.
    pub(super) fn want_turn(&mut self) {
        self.is_turn_wanted = true;
    }

    pub(super) fn is_turn_wanted(&self) -> bool {
        self.is_turn_wanted
    }

    pub(super) fn add_query(&mut self, query: Sender<()>) {
        self.queries.push(query);
        self.want_turn();
    }

    /// How long until the second that the kernel is `filling` is over.
    pub(super) fn until_second_ends(&self, filling: Tick) -> Duration {
        let by_clock = Duration::from_millis(start_of(filling + 1).saturating_sub(time::now()));
        by_clock.min(LONGEST_TICK.saturating_sub(self.last_second.elapsed()))
    }

    /// How long until the next turn is due.
    pub(super) fn until_turn(&self, filling: Tick) -> Duration {
        if self.is_turn_wanted { Duration::ZERO } else { self.until_second_ends(filling) }
    }

    /// Opens a turn that gathers `tick`, and returns its number.
    pub(super) fn open_turn(&mut self, tick: Tick, ends_second: bool, now: Instant) -> u64 {
        (self.turns, self.is_turn_wanted) = (self.turns + 1, false);
        if ends_second {
            self.last_second = now;
        }
        let queries = std::mem::take(&mut self.queries);
        self.open.push_back(OpenTurn { number: self.turns, tick, queries });
        self.turns
    }

    pub(super) fn add_update(&mut self, update: RawUpdate, now: Instant) {
        self.updates.push(update);
        self.deadline.get_or_insert(now + PATIENCE);
    }

    /// Passes on what is ready, given the last turn that every trace has `answered`. Returns false if
    /// naming has stopped.
    pub(super) fn pass_on(&mut self, answered: u64, filling: Tick, now: Instant) -> bool {
        let complete = self.open.iter().take_while(|turn| turn.number <= answered).count();
        if complete == 0 && self.deadline.is_none_or(|deadline| now < deadline) {
            return true;
        }
        let queries = self.open.drain(..complete).flat_map(|turn| turn.queries).collect();
        let complete_before = self.open.front().map_or(filling, |turn| turn.tick);
        let mut updates = std::mem::take(&mut self.updates);
        updates.sort_by_key(|update| update.trace.id);
        self.deadline = None;
        self.naming.send(RawTick { updates, complete_before, queries }).is_ok()
    }

    /// Passes on all that is left, including the queries that came too late for any turn.
    pub(super) fn finish(mut self, filling: Tick) {
        self.open_turn(filling, false, Instant::now());
        self.pass_on(u64::MAX, filling, Instant::now());
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::TryRecvError;

    use memtrace_profile::trace::{Point, Trace};

    use super::*;

    fn update() -> RawUpdate {
        let (trace, point) = (Trace::default(), Point::default());
        let (names, stacks, changes, extras) = Default::default();
        RawUpdate { trace, point, names, stacks, changes, extras }
    }

    #[test]
    fn a_trace_that_is_behind_holds_up_a_query_but_not_the_updates_of_the_others() {
        let ((mut ticks, named), now) = (Ticks::new(), Instant::now());
        let (query, answer) = mpsc::channel();
        ticks.add_query(query);
        let turn = ticks.open_turn(Tick(10), true, now);
        ticks.add_update(update(), now);
        assert!(ticks.pass_on(turn - 1, Tick(11), now) && named.try_recv().is_err());
        for (answered, complete_before, of_query) in
            [(turn - 1, 10, TryRecvError::Empty), (turn, 11, TryRecvError::Disconnected)]
        {
            ticks.pass_on(answered, Tick(11), now + PATIENCE);
            let tick = named.try_recv().unwrap();
            assert_eq!((tick.updates.len(), tick.complete_before), (1, Tick(complete_before)));
            drop(tick);
            assert_eq!(answer.try_recv(), Err(of_query));
            ticks.add_update(update(), now);
        }
    }

    #[test]
    fn a_query_that_comes_after_the_last_turn_still_waits_for_the_store() {
        let ((mut ticks, named), (query, answer)) = (Ticks::new(), mpsc::channel());
        ticks.add_query(query);
        ticks.finish(Tick(10));
        assert_eq!(answer.try_recv(), Err(TryRecvError::Empty));
        drop(named);
        assert_eq!(answer.try_recv(), Err(TryRecvError::Disconnected));
    }
}
