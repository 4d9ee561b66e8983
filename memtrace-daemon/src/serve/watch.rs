//! Streams each tick's changes to whoever watches. A client that falls behind misses ticks, and is
//! told how many; the tracer never waits for it.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use memtrace_api::{status_of, tick_chunks, v1};
use memtrace_profile::Result;
use memtrace_profile::query::{Filter, Names};
use memtrace_profile::record::{StackId, Update};
use memtrace_profile::store::Reader;
use memtrace_profile::time::Tick;
use memtrace_profile::trace::{Trace, TraceId};
use tokio::sync::broadcast::{self, error::RecvError};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

const BUFFERED_TICKS: usize = 8;
/// A live trace has an update in every second, so one that is silent for this long has ended.
const MAX_SILENT_SECONDS: u32 = 60;
/// Watchers are limited because each takes a thread.
const MAX_WATCHERS: usize = 64;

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

    pub(crate) fn publish(&self, updates: Vec<Update>) {
        // It fails only when nobody is watching.
        let _ = self.0.send(Arc::new(updates));
    }
}

impl Feed {
    pub(super) fn subscribe(
        &self,
        filter: &Filter,
        store: PathBuf,
    ) -> Result<ReceiverStream<Result<v1::Tick, Status>>, Status> {
        let matches = filter.matcher().map_err(status_of)?;
        let sender =
            self.0.upgrade().ok_or_else(|| Status::unavailable("the daemon is stopping"))?;
        if sender.receiver_count() >= MAX_WATCHERS {
            return Err(Status::resource_exhausted(format!(
                "{MAX_WATCHERS} clients are watching already"
            )));
        }
        let (ticks, (client, stream)) = (sender.subscribe(), mpsc::channel(2));
        tokio::task::spawn_blocking(move || {
            let watcher = Watcher::new(store);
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
                        // A client that has gone is noticed above.
                        tick_chunks(self.describe(update)?)
                            .into_iter()
                            .for_each(|chunk| _ = client.blocking_send(Ok(chunk)));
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

    fn describe(&mut self, update: &Update) -> Result<v1::Tick> {
        let trace = update.trace.id;
        let sent = self.sent.entry(trace).or_default();
        sent.last_tick = update.point.as_ref().map_or(sent.last_tick, |point| point.start);
        let new: Vec<StackId> = update
            .changes
            .iter()
            .map(|(_, change)| change.stack)
            .filter(|&id| sent.stacks.insert(id))
            .collect();
        let stacks = match new.is_empty() {
            true => Vec::new(),
            false => self.names.stacks(&Reader::beside_writer(&self.store)?, trace, &new)?,
        };
        if !update.trace.is_live() {
            self.sent.remove(&trace);
            self.names.forget(trace);
        }
        Ok(v1::Tick {
            trace: Some(update.trace.clone().into()),
            point: update.point.clone().map(Into::into),
            frames: self.names.take_new_frames().into_iter().map(Into::into).collect(),
            stacks: new
                .iter()
                .zip(stacks)
                .map(|(id, (frames, cut))| v1::Stack::new(id.0, frames, cut))
                .collect(),
            changes: update.changes.iter().copied().map(Into::into).collect(),
            missed: std::mem::take(&mut self.missed),
        })
    }
}

#[cfg(test)]
mod tests {
    use memtrace_profile::record::{Account, Change, Location, LocationId, Stack, Weight};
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
            let message = self.watcher.describe(&updates[0]).unwrap();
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
    fn a_trace_whose_end_was_missed_is_forgotten() {
        let mut stream = Stream::new();
        stream.send(1, 0, 0..10, false);
        stream.send(2, MAX_SILENT_SECONDS + 1, 0..10, false);
        assert_eq!(stream.watcher.sent.keys().collect::<Vec<_>>(), [&TraceId(2)]);
    }
}
