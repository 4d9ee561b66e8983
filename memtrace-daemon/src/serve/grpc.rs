//! Answers gRPC calls from the store.

use std::fs::File;
use std::io::Read;
use std::sync::Arc;

use memtrace_api::v1::memtrace_server::{Memtrace, MemtraceServer};
use memtrace_api::{profile_chunks, status_of, survey_messages, v1};
use memtrace_profile::query::{Filter, PackedProfile, Query, SurveyQuery, View};
use memtrace_profile::store::Reader;
use memtrace_profile::{Result, Source};
use memtrace_tracer::{GateUse, Pid, Process, ReleaseScope};
use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};
use tokio_stream::wrappers::ReceiverStream;
use tonic::service::Routes;
use tonic::{Request, Response, Status};

use super::auth::Right;
use super::backend::Backend;
use super::delivery::Delivery;
use super::room::ROOM;
use super::scans;

const PIECE_BYTES: u64 = 256 << 10;

type Answer<T> = Result<Response<T>, Status>;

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
    /// Answers a query with the stream of messages that `question` gives.
    async fn stream<T: 'static, M: Iterator<Item = Result<T, Status>> + Send + 'static>(
        &self,
        query: Request<v1::Query>,
        question: fn(&Reader, &Query) -> Result<M>,
    ) -> Answer<Delivery<T>> {
        let query = Query::try_from(query.into_inner()).map_err(status_of)?;
        let answer = self.0.ask(move |store| question(store, &query)).await;
        let (messages, share) = answer.map_err(status_of)?;
        Ok(Response::new(Delivery::new(messages, share)))
    }

    async fn status(&self, filter: Filter) -> Answer<v1::Status> {
        let answer = self.0.ask(move |store| store.status(&filter)).await;
        let (summaries, _share) = answer.map_err(status_of)?;
        Ok(Response::new(v1::Status { traces: summaries.into_iter().map(Into::into).collect() }))
    }

    /// Starts or stops a trace with `act`, if the caller may, and answers with the status of the process.
    async fn control(
        &self,
        request: Request<v1::Target>,
        act: fn(&Backend, v1::Target) -> anyhow::Result<()>,
    ) -> Answer<v1::Status> {
        require_control(&request, "starting or stopping a trace")?;
        let (backend, target) = (Arc::clone(&self.0), request.into_inner());
        let done = tokio::task::spawn_blocking(move || act(&backend, target)).await;
        done.unwrap_or_else(|error| Err(error.into()))
            .map_err(|error| Status::failed_precondition(format!("{error:#}")))?;
        self.status(Filter { pids: vec![target.pid], ..Filter::default() }).await
    }
}

fn require_control<T>(request: &Request<T>, action: &str) -> Result<(), Status> {
    match request.extensions().get() {
        Some(Right::Control) => Ok(()),
        Some(Right::Read) | None => Err(Status::permission_denied(format!(
            "{action} takes root on the Unix socket, or the control token"
        ))),
    }
}

fn chunks(profile: PackedProfile) -> impl Iterator<Item = Result<v1::Profile, Status>> {
    let (header, samples) = profile.into_parts();
    profile_chunks(header, samples).map(Ok)
}

/// How much memory a temporary file takes: all of its size on a tmpfs, and none on a disk.
fn memory_of(file: &File) -> usize {
    let is_in_memory = fstatfs(file).is_ok_and(|system| system.filesystem_type() == TMPFS_MAGIC);
    file.metadata().ok().filter(|_| is_in_memory).map_or(0, |metadata| metadata.len() as usize)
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
    type GetProfileStream = Delivery<v1::Profile>;
    type GetHeapProfilesStream = Delivery<v1::Profile>;
    type GetTimelineStream = Delivery<v1::Timeline>;
    type GetRecordingStream = Delivery<v1::Piece>;
    type GetSurveysStream = Delivery<v1::SurveyMessage>;
    type TakeSurveysStream = Delivery<v1::SurveyMessage>;
    type ScanHeapStream = scans::Messages;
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
        self.stream(query, |store, query| Ok(chunks(View::new(store)?.packed_profile(query)?)))
            .await
    }

    async fn get_heap_profiles(
        &self,
        query: Request<v1::Query>,
    ) -> Answer<Self::GetHeapProfilesStream> {
        self.stream(query, |store, query| {
            Ok(View::new(store)?.packed_heap_profiles(query)?.into_iter().flat_map(chunks))
        })
        .await
    }

    async fn get_timeline(&self, query: Request<v1::Query>) -> Answer<Self::GetTimelineStream> {
        self.stream(query, |store, query| {
            Ok(store.timelines(query)?.into_iter().map(|timeline| Ok(timeline.into())))
        })
        .await
    }

    async fn get_recording(&self, query: Request<v1::Query>) -> Answer<Self::GetRecordingStream> {
        self.stream(query, |store, query| {
            let file = store.recording(query)?;
            store.charge(memory_of(&file))?.keep();
            Ok(pieces(file))
        })
        .await
    }

    async fn get_surveys(
        &self,
        question: Request<v1::SurveyQuery>,
    ) -> Answer<Self::GetSurveysStream> {
        let question = SurveyQuery::try_from(question.into_inner()).map_err(status_of)?;
        let (series, share) =
            self.0.ask(move |store| store.surveys(&question)).await.map_err(status_of)?;
        Ok(Response::new(Delivery::new(survey_messages(series).map(Ok), share)))
    }

    async fn take_surveys(
        &self,
        request: Request<v1::SurveyRequest>,
    ) -> Answer<Self::TakeSurveysStream> {
        require_control(&request, "a fresh survey")?;
        let (backend, v1::SurveyRequest { filter, cgroup }) =
            (Arc::clone(&self.0), request.into_inner());
        let take = move || {
            backend.fresh.take(
                &filter.unwrap_or_default().into(),
                cgroup.as_deref(),
                &backend.known,
            )
        };
        let series = tokio::task::spawn_blocking(take)
            .await
            .map_err(|error| Status::internal(error.to_string()))??;
        // The answer waits for its client like any other, so it takes its place among those.
        let ((), share) = ROOM.admit(|_| std::future::ready(Ok(()))).await.map_err(status_of)?;
        Ok(Response::new(Delivery::new(survey_messages(series).map(Ok), share)))
    }

    async fn scan_heap(&self, request: Request<v1::ScanRequest>) -> Answer<Self::ScanHeapStream> {
        require_control(&request, "a scan of a heap")?;
        scans::start(request.into_inner().into(), Arc::clone(&self.0.known))
            .await
            .map(Response::new)
    }

    async fn watch(&self, filter: Request<v1::Filter>) -> Answer<Self::WatchStream> {
        let (filter, attention) = (filter.into_inner().into(), self.0.tracer.pay_attention());
        self.0.feed.subscribe(&filter, self.0.store.clone(), attention).map(Response::new)
    }
}
