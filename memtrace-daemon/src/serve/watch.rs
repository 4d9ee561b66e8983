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
use memtrace_profile::trace::{Trace, TraceId};
use tokio::sync::broadcast::{self, error::RecvError};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

const BUFFERED_TICKS: usize = 8;
/// Each takes a thread.
const MAX_WATCHERS: usize = 64;

type Ticks = Arc<Vec<Update>>;
type Client = mpsc::Sender<Result<v1::Tick, Status>>;

/// The tracer's end. Dropping it ends every stream.
pub(crate) struct Publisher(broadcast::Sender<Ticks>);

/// The service's end.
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
            let watcher =
                Watcher { store, names: Names::default(), sent: HashMap::new(), missed: 0 };
            if let Err(error) = watcher.run(ticks, matches, &client) {
                let _ = client.blocking_send(Err(status_of(error)));
            }
        });
        Ok(ReceiverStream::new(stream))
    }
}

struct Watcher {
    store: PathBuf,
    names: Names,
    sent: HashMap<TraceId, HashSet<StackId>>,
    missed: u64,
}

impl Watcher {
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
                }
                Err(RecvError::Lagged(count)) => self.missed += count,
                Err(RecvError::Closed) => break,
            }
        }
        Ok(())
    }

    fn describe(&mut self, update: &Update) -> Result<v1::Tick> {
        let trace = update.trace.id;
        let sent = self.sent.entry(trace).or_default();
        let new: Vec<StackId> = update
            .changes
            .iter()
            .map(|(_, change)| change.stack)
            .filter(|&id| sent.insert(id))
            .collect();
        let stacks = match new.is_empty() {
            true => Vec::new(),
            false => self.names.stacks(&Reader::beside_writer(&self.store)?, trace, &new)?,
        };
        if !update.trace.is_live() {
            self.sent.remove(&trace);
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
