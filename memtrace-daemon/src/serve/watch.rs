//! Streams each tick's changes to whoever watches. A client that falls behind misses ticks, and is
//! told how many; the tracer never waits for it.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use memtrace_api::{status_of, tick_chunks, v1};
use memtrace_profile::Result;
use memtrace_profile::query::{Filter, Names};
use memtrace_profile::record::{Account, Change, StackId, Update};
use memtrace_profile::store::Reader;
use memtrace_profile::time::Tick;
use memtrace_profile::trace::{Trace, TraceId};
use memtrace_tracer::Attention;
use tokio::sync::broadcast::{self, error::RecvError};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

const BUFFERED_TICKS: usize = 8;
/// A live trace has an update in every second, so one that is silent for this long has ended.
const MAX_SILENT_SECONDS: u32 = 60;
/// Watchers are limited because each takes a thread.
const MAX_WATCHERS: usize = 64;
/// A tick is described and sent in parts of at most this many new stacks and changes, so that what a
/// watcher holds does not grow with the tick.
const STACKS_PER_PART: usize = 512;
const CHANGES_PER_PART: usize = 8192;

type Ticks = Arc<Vec<Update>>;
type Client = mpsc::Sender<Result<v1::Tick, Status>>;

/// The tracer's end of the channel of ticks. Dropping it ends every stream.
pub(crate) struct Publisher(broadcast::Sender<Ticks>);

/// The gRPC service's end of that channel, from which each watcher gets a stream.
pub(crate) struct Feed(broadcast::WeakSender<Ticks>);

impl Publisher {
    pub(crate) fn new() -> Self {
        Self(broadcast::Sender::new(BUFFERED_TICKS))
    }

    pub(crate) fn feed(&self) -> Feed {
        Feed(self.0.downgrade())
    }

    pub(crate) fn publish(&self, mut updates: Vec<Update>) {
        // Watchers read names from the store, and a stalled one would only keep these alive.
        for update in &mut updates {
            (update.stacks, update.locations) = (Vec::new(), Vec::new());
        }
        // It fails only when nobody is watching.
        let _ = self.0.send(Arc::new(updates));
    }
}

impl Feed {
    pub(super) fn subscribe(
        &self,
        filter: &Filter,
        store: PathBuf,
        attention: Attention,
    ) -> Result<ReceiverStream<Result<v1::Tick, Status>>, Status> {
        let matches = filter.matcher().map_err(status_of)?;
        let sender =
            self.0.upgrade().ok_or_else(|| Status::unavailable("the daemon is stopping"))?;
        if sender.receiver_count() >= MAX_WATCHERS {
            return Err(Status::resource_exhausted(format!(
                "{MAX_WATCHERS} clients are watching already, which is memtraced's limit. Close \
                 one, and try again"
            )));
        }
        let (ticks, (client, stream)) = (sender.subscribe(), mpsc::channel(1));
        tokio::task::spawn_blocking(move || {
            let (watcher, _attention) = (Watcher::new(store), attention);
            if let Err(error) = watcher.run(ticks, matches, &client) {
                let _ = client.blocking_send(Err(status_of(error)));
            }
        });
        Ok(ReceiverStream::new(stream))
    }
}

/// One client's stream. It remembers what the client has been sent, for as long as that may be of use.
struct Watcher {
    store: PathBuf,
    names: Names,
    sent: HashMap<TraceId, Sent>,
    missed: u64,
}

/// What the client has been sent of one trace.
#[derive(Default)]
struct Sent {
    stacks: HashSet<StackId>,
    last_tick: Tick,
}

impl Watcher {
    fn new(store: PathBuf) -> Self {
        Self { store, names: Names::default(), sent: HashMap::new(), missed: 0 }
    }

    fn run(
        mut self,
        mut ticks: broadcast::Receiver<Ticks>,
        matches: impl Fn(&Trace) -> bool,
        client: &Client,
    ) -> Result<()> {
        while !client.is_closed() {
            match ticks.blocking_recv() {
                Ok(updates) => {
                    for update in updates
                        .iter()
                        .filter(|update| update.point.is_some() && matches(&update.trace))
                    {
                        self.describe(update, |chunk| client.blocking_send(Ok(chunk)).is_ok())?;
                    }
                    self.forget_silent_traces(&updates);
                }
                Err(RecvError::Lagged(count)) => self.missed += count,
                Err(RecvError::Closed) => break,
            }
        }
        Ok(())
    }

    /// Forgets the traces that ended in a tick that the client missed. Forgetting a live trace would
    /// do no harm: its stacks would only be sent again.
    fn forget_silent_traces(&mut self, updates: &[Update]) {
        let starts = updates.iter().filter_map(|update| Some(update.point.as_ref()?.start));
        let Some(now) = starts.max() else { return };
        for (trace, _) in
            self.sent.extract_if(|_, sent| now.since(sent.last_tick) > MAX_SILENT_SECONDS)
        {
            self.names.forget(trace);
        }
    }

    /// Passes the messages of an update to `send`, which tells whether the client is still there.
    fn describe(&mut self, update: &Update, mut send: impl FnMut(v1::Tick) -> bool) -> Result<()> {
        let trace = update.trace.id;
        let sent = self.sent.entry(trace).or_default();
        sent.last_tick = update.point.as_ref().map_or(sent.last_tick, |point| point.start);
        let (mut point, mut rest) = (update.point.clone(), &update.changes[..]);
        while point.is_some() || !rest.is_empty() {
            let (changes, new) = sent.next_part(&mut rest);
            let stacks = match new.is_empty() {
                true => Vec::new(),
                false => self.names.stacks(&Reader::beside_writer(&self.store)?, trace, &new)?,
            };
            let part = v1::Tick {
                trace: Some(update.trace.clone().into()),
                point: point.take().map(Into::into),
                frames: self.names.take_new_frames().into_iter().map(Into::into).collect(),
                stacks: new
                    .iter()
                    .zip(stacks)
                    .map(|(id, (frames, cut))| v1::Stack::new(id.0, frames, cut))
                    .collect(),
                changes: changes.iter().copied().map(Into::into).collect(),
                missed: std::mem::take(&mut self.missed),
            };
            if !tick_chunks(part).all(&mut send) {
                break;
            }
        }
        if !update.trace.is_live() {
            self.sent.remove(&trace);
            self.names.forget(trace);
        }
        Ok(())
    }
}

impl Sent {
    /// Takes the changes of one part off the front of `rest`. Returns them, and those of their
    /// stacks that the client lacks, which count as sent from now on.
    fn next_part<'a>(
        &mut self,
        rest: &mut &'a [(Account, Change)],
    ) -> (&'a [(Account, Change)], Vec<StackId>) {
        let (mut count, mut new) = (0, Vec::new());
        while count < rest.len().min(CHANGES_PER_PART) && new.len() < STACKS_PER_PART {
            new.extend(Some(rest[count].1.stack).filter(|&id| self.stacks.insert(id)));
            count += 1;
        }
        let changes;
        (changes, *rest) = rest.split_at(count);
        (changes, new)
    }
}

#[cfg(test)]
mod tests {
    use memtrace_profile::record::{Location, LocationId, Stack, Weight};
    use memtrace_profile::store::{Purpose, Writer};
    use memtrace_profile::trace::{End, EndReason, Point};
    use tempfile::NamedTempFile;

    use super::*;

    /// A watcher of a real store, and a client that numbers frames from the first that was ever sent.
    struct Stream {
        writer: Writer,
        watcher: Watcher,
        frames: Vec<v1::Frame>,
        _file: NamedTempFile,
    }

    impl Stream {
        fn new() -> Self {
            let file = NamedTempFile::new().unwrap();
            let writer = Writer::open(file.path(), Purpose::Recording).unwrap();
            Self {
                writer,
                watcher: Watcher::new(file.path().to_owned()),
                frames: Vec::new(),
                _file: file,
            }
        }

        fn messages(&mut self, update: &Update) -> Vec<v1::Tick> {
            let mut messages = Vec::new();
            let send = |message| {
                messages.push(message);
                true
            };
            self.watcher.describe(update, send).unwrap();
            messages
        }

        /// Sends a second in which a trace allocates from a new stack, whose frames are at `offsets`.
        /// Checks that the client reads the stack rightly.
        fn send(&mut self, trace: u32, second: u32, offsets: std::ops::Range<u32>, ends: bool) {
            let (stack, tick) = (StackId(second), Tick(1_800_000_000) + second);
            let end = ends.then_some(End { at_ms: 0, reason: EndReason::Exec });
            let location = |offset| (LocationId(offset), Location::anonymous(offset.into()));
            let locations = offsets.clone().map(LocationId).collect();
            let updates = [Update {
                trace: Trace { id: TraceId(trace), end, ..Trace::default() },
                point: Some(Point { start: tick, end: tick + 1, ..Point::default() }),
                locations: offsets.clone().map(location).collect(),
                stacks: vec![(stack, Stack { locations, cut: None })],
                changes: vec![(Account::Heap, Change::allocated(stack, tick, Weight::exact(8, 1)))],
            }];
            self.writer.append(&updates).unwrap();
            let message = self.messages(&updates[0]).remove(0);
            self.watcher.forget_silent_traces(&updates);
            self.frames.extend(message.frames);
            let read =
                message.stacks[0].frames.iter().map(|&index| self.frames[index as usize].offset);
            assert!(read.eq(offsets.map(u64::from)));
        }
    }

    #[test]
    fn the_frames_of_ended_traces_are_forgotten_and_their_numbers_are_not_used_again() {
        let mut stream = Stream::new();
        for second in 0..40 {
            stream.send(1, second, 0..10, false);
            stream.send(2 + second, second, 1000 * (second + 1)..1000 * (second + 2), true);
            assert!(stream.watcher.names.frame_count() < 20_000);
        }
        // The live trace's frames were sent once, and those of the first to end have to be sent again.
        assert_eq!(stream.frames.len(), 40_010);
        stream.send(99, 40, 1000..2000, true);
        assert_eq!(stream.frames.len(), 41_010);
    }

    #[test]
    fn a_large_tick_comes_in_parts_with_each_stack_once_and_before_its_changes() {
        let (mut stream, tick) = (Stream::new(), Tick(1_800_000_000));
        let ids = || (0..2000).map(StackId);
        let change = |id| (Account::Heap, Change::allocated(id, tick, Weight::exact(8, 1)));
        let updates = [Update {
            point: Some(Point { start: tick, end: tick + 1, ..Point::default() }),
            stacks: ids().map(|id| (id, Stack { locations: Vec::new(), cut: None })).collect(),
            changes: ids().cycle().take(20_000).map(change).collect(),
            ..Update::default()
        }];
        stream.writer.append(&updates).unwrap();
        let (mut known, mut changes) = (HashSet::new(), 0);
        for (index, part) in stream.messages(&updates[0]).into_iter().enumerate() {
            assert_eq!(part.point.is_some(), index == 0);
            assert!(part.stacks.len() <= STACKS_PER_PART && part.changes.len() <= CHANGES_PER_PART);
            assert!(part.stacks.iter().all(|stack| known.insert(stack.id)));
            assert!(part.changes.iter().all(|change| known.contains(&change.stack)));
            changes += part.changes.len();
        }
        assert_eq!(changes, 20_000);
    }

    #[test]
    fn a_trace_whose_end_was_missed_is_forgotten() {
        let mut stream = Stream::new();
        stream.send(1, 0, 0..10, false);
        stream.send(2, MAX_SILENT_SECONDS + 1, 0..10, false);
        assert_eq!(stream.watcher.sent.keys().collect::<Vec<_>>(), [&TraceId(2)]);
    }
}
