//! Answers gRPC calls from the store.

use std::fs::File;
use std::io::Read;
use std::path::PathBuf;
use std::time::Duration;
use std::vec::IntoIter;

use memtrace_api::v1::{self, memtrace_server::Memtrace};
use memtrace_api::{profile_chunks, status_of};
use memtrace_profile::store::Reader;
use memtrace_profile::{Result, Source};
use memtrace_tracer::Remote;
use tokio_stream::Iter;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status};

use crate::watch::Feed;

/// A query waits this long for the present tick, and then makes do with the last.
const FRESHNESS_WAIT: Duration = Duration::from_secs(30);

const PIECE_BYTES: u64 = 256 << 10;

type Answer<T> = Result<Response<T>, Status>;
type Messages<T> = Iter<IntoIter<Result<T, Status>>>;

pub(crate) struct Service {
    pub(crate) store: PathBuf,
    pub(crate) tracer: Remote,
    pub(crate) feed: Feed,
}

impl Service {
    /// The store is let go before the answer is sent, so a slow client pins nothing in it.
    async fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&Reader) -> Result<T> + Send + 'static,
    ) -> Answer<T> {
        let (store, tracer) = (self.store.clone(), self.tracer.clone());
        let answer = tokio::task::spawn_blocking(move || {
            tracer.flush(FRESHNESS_WAIT);
            question(&Reader::beside_writer(&store)?)
        });
        answer
            .await
            .map_err(|error| Status::internal(error.to_string()))?
            .map(Response::new)
            .map_err(status_of)
    }
}

fn messages<T>(all: impl IntoIterator<Item = impl Into<T>>) -> Messages<T> {
    tokio_stream::iter(all.into_iter().map(|message| Ok(message.into())).collect::<Vec<_>>())
}

/// Reading blocks, but only on a file that has just been written.
fn pieces(file: File) -> impl Iterator<Item = Result<v1::Piece, Status>> {
    std::iter::from_fn(move || {
        let mut bytes = Vec::new();
        let read = (&file).take(PIECE_BYTES).read_to_end(&mut bytes);
        read.map(|count| (count > 0).then_some(v1::Piece { bytes }))
            .map_err(Status::from)
            .transpose()
    })
}

#[tonic::async_trait]
impl Memtrace for Service {
    type GetProfileStream = Messages<v1::Profile>;
    type GetTimelineStream = Messages<v1::Timeline>;
    type GetRecordingStream = Iter<Box<dyn Iterator<Item = Result<v1::Piece, Status>> + Send>>;
    type WatchStream = ReceiverStream<Result<v1::Tick, Status>>;

    async fn get_status(&self, filter: Request<v1::Filter>) -> Answer<v1::Status> {
        self.ask(|store| {
            let summaries = store.status(&filter.into_inner().into())?;
            Ok(v1::Status { traces: summaries.into_iter().map(Into::into).collect() })
        })
        .await
    }

    async fn get_profile(&self, query: Request<v1::Query>) -> Answer<Self::GetProfileStream> {
        self.ask(|store| {
            Ok(messages(profile_chunks(store.profile(&query.into_inner().try_into()?)?)))
        })
        .await
    }

    async fn get_timeline(&self, query: Request<v1::Query>) -> Answer<Self::GetTimelineStream> {
        self.ask(|store| Ok(messages(store.timelines(&query.into_inner().try_into()?)?))).await
    }

    async fn get_recording(&self, query: Request<v1::Query>) -> Answer<Self::GetRecordingStream> {
        let file = self.ask(|store| store.recording(&query.into_inner().try_into()?)).await?;
        Ok(file.map(|file| tokio_stream::iter(Box::new(pieces(file)) as _)))
    }

    async fn watch(&self, filter: Request<v1::Filter>) -> Answer<Self::WatchStream> {
        self.feed.subscribe(&filter.into_inner().into(), self.store.clone()).map(Response::new)
    }
}
