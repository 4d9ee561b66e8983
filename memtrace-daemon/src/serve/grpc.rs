//! Answers gRPC calls from the store.

use std::fs::File;
use std::io::Read;
use std::sync::Arc;
use std::vec::IntoIter;

use memtrace_api::v1::memtrace_server::{Memtrace, MemtraceServer};
use memtrace_api::{profile_chunks, status_of, v1};
use memtrace_profile::query::Filter;
use memtrace_profile::store::Reader;
use memtrace_profile::{Result, Source};
use memtrace_tracer::{GateUse, Pid, Process, ReleaseScope};
use tokio_stream::Iter;
use tokio_stream::wrappers::ReceiverStream;
use tonic::service::Routes;
use tonic::{Request, Response, Status};

use super::auth::Right;
use super::backend::Backend;

const PIECE_BYTES: u64 = 256 << 10;

type Answer<T> = Result<Response<T>, Status>;
type Pieces = Box<dyn Iterator<Item = Result<v1::Piece, Status>> + Send>;
type Messages<T> = Iter<IntoIter<Result<T, Status>>>;

struct Service(Arc<Backend>);

/// The routes of memtrace's gRPC service, and of the standard reflection and health services.
pub(super) async fn routes(backend: Arc<Backend>) -> anyhow::Result<axum::Router> {
    let (health, health_service) = tonic_health::server::health_reporter();
    health.set_serving::<MemtraceServer<Service>>().await;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(v1::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let routes = Routes::new(MemtraceServer::new(Service(backend))).add_service(health_service);
    Ok(routes
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?)
        .into_axum_router())
}

impl Service {
    async fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&Reader) -> Result<T> + Send + 'static,
    ) -> Answer<T> {
        self.0.ask(question).await.map(Response::new).map_err(status_of)
    }

    async fn status(&self, filter: Filter) -> Answer<v1::Status> {
        self.ask(move |store| {
            Ok(v1::Status { traces: store.status(&filter)?.into_iter().map(Into::into).collect() })
        })
        .await
    }

    /// Starts or stops a trace with `act`, if the caller may, and answers with the status of the process.
    async fn control(
        &self,
        request: Request<v1::Target>,
        act: fn(&Backend, v1::Target) -> anyhow::Result<()>,
    ) -> Answer<v1::Status> {
        if request.extensions().get() != Some(&Right::Control) {
            return Err(Status::permission_denied(
                "starting or stopping a trace takes root on the Unix socket, or the control token",
            ));
        }
        let (backend, target) = (Arc::clone(&self.0), request.into_inner());
        let done = tokio::task::spawn_blocking(move || act(&backend, target)).await;
        done.unwrap_or_else(|error| Err(error.into()))
            .map_err(|error| Status::failed_precondition(format!("{error:#}")))?;
        self.status(Filter { pids: vec![target.pid], ..Filter::default() }).await
    }
}

fn messages<T>(all: impl IntoIterator<Item = impl Into<T>>) -> Messages<T> {
    tokio_stream::iter(all.into_iter().map(|message| Ok(message.into())).collect::<Vec<_>>())
}

/// Reading blocks, but only on a file that has just been written.
fn pieces(file: File) -> Pieces {
    Box::new(std::iter::from_fn(move || {
        let mut bytes = Vec::new();
        let read = (&file).take(PIECE_BYTES).read_to_end(&mut bytes);
        read.map(|count| (count > 0).then_some(v1::Piece { bytes }))
            .map_err(Status::from)
            .transpose()
    }))
}

#[tonic::async_trait]
impl Memtrace for Service {
    type GetProfileStream = Messages<v1::Profile>;
    type GetHeapProfilesStream = Messages<v1::Profile>;
    type GetTimelineStream = Messages<v1::Timeline>;
    type GetRecordingStream = Iter<Pieces>;
    type WatchStream = ReceiverStream<Result<v1::Tick, Status>>;

    async fn get_status(&self, filter: Request<v1::Filter>) -> Answer<v1::Status> {
        self.status(filter.into_inner().into()).await
    }

    async fn start_trace(&self, request: Request<v1::Target>) -> Answer<v1::Status> {
        self.control(request, |backend, target| {
            let mut policy = backend.policy.clone();
            if target.gate {
                policy.gate = GateUse::Always;
            }
            Ok(backend.tracer.trace(&Process::select(Pid(target.pid))?, policy)?)
        })
        .await
    }

    async fn stop_trace(&self, request: Request<v1::Target>) -> Answer<v1::Status> {
        self.control(request, |backend, v1::Target { pid, .. }| {
            anyhow::ensure!(
                backend.tracer.release(Pid(pid), ReleaseScope::Any),
                "pid {pid} is not being traced. See `memtrace status`"
            );
            Ok(())
        })
        .await
    }

    async fn get_profile(&self, query: Request<v1::Query>) -> Answer<Self::GetProfileStream> {
        self.ask(|store| {
            Ok(messages(profile_chunks(store.profile(&query.into_inner().try_into()?)?)))
        })
        .await
    }

    async fn get_heap_profiles(
        &self,
        query: Request<v1::Query>,
    ) -> Answer<Self::GetHeapProfilesStream> {
        self.ask(|store| {
            let profiles = store.heap_profiles(&query.into_inner().try_into()?)?;
            Ok(messages(profiles.into_iter().flat_map(profile_chunks)))
        })
        .await
    }

    async fn get_timeline(&self, query: Request<v1::Query>) -> Answer<Self::GetTimelineStream> {
        self.ask(|store| Ok(messages(store.timelines(&query.into_inner().try_into()?)?))).await
    }

    async fn get_recording(&self, query: Request<v1::Query>) -> Answer<Self::GetRecordingStream> {
        let file = self.ask(|store| store.recording(&query.into_inner().try_into()?)).await?;
        Ok(file.map(|file| tokio_stream::iter(pieces(file))))
    }

    async fn watch(&self, filter: Request<v1::Filter>) -> Answer<Self::WatchStream> {
        self.0.feed.subscribe(&filter.into_inner().into(), self.0.store.clone()).map(Response::new)
    }
}
