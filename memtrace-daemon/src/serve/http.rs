//! The routes that Go's own servers have for profiles, and those for Prometheus and for probes.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::{Query, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use memtrace_profile::Error;
use memtrace_profile::profile::Metric;
use memtrace_profile::query::{Selection, View};
use memtrace_profile::render::pprof::Pprof;
use memtrace_profile::time::{self, Time, start_of, tick_of};

use super::backend::Backend;
use super::delivery::Delivery;
use super::exposition::CONTENT_TYPE;
use super::room::Share;

/// How long a CPU profile takes if the client does not say. Go's servers use the same default.
const DEFAULT_CPU_SECONDS: u32 = 30;
const MAX_SECONDS: u32 = 600;
const PIECE_BYTES: usize = 256 << 10;

pub(super) fn routes(backend: Arc<Backend>) -> Router {
    let profile =
        |metric| get(move |State(backend), Query(parameters)| profile(backend, metric, parameters));
    Router::new()
        .route("/debug/pprof/heap", profile(Metric::InuseSpace))
        .route("/debug/pprof/allocs", profile(Metric::AllocSpace))
        .route("/debug/pprof/profile", profile(Metric::Cpu))
        .route("/metrics", get(metrics))
        .route("/healthz", get(health))
        .with_state(backend)
}

async fn metrics(State(backend): State<Arc<Backend>>) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, CONTENT_TYPE)], backend.metrics.render())
}

async fn health(State(backend): State<Arc<Backend>>) -> impl IntoResponse {
    match backend.metrics.is_ticking() {
        true => (StatusCode::OK, "ok\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "the tracer has stalled\n"),
    }
}

async fn profile(
    backend: Arc<Backend>,
    metric: Metric,
    parameters: Vec<(String, String)>,
) -> Response {
    let (status, problem) = match answer(&backend, metric, parameters).await {
        Ok((bytes, share)) => return download(bytes, share),
        Err(Error::Invalid(problem)) => (StatusCode::BAD_REQUEST, problem),
        Err(Error::NotCovered(problem)) => (StatusCode::NOT_FOUND, problem),
        Err(error) => (StatusCode::SERVICE_UNAVAILABLE, error.to_string()),
    };
    // With this header, `go tool pprof` shows the text.
    (status, [("X-Go-Pprof", "1")], problem + "\n").into_response()
}

fn download(bytes: Vec<u8>, share: Arc<Share>) -> Response {
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream".to_owned()),
        (header::CONTENT_LENGTH, bytes.len().to_string()),
    ];
    // The pieces are copies, so that one that waits in a connection does not keep the whole alive.
    let starts = (0..bytes.len()).step_by(PIECE_BYTES);
    let pieces =
        starts.map(move |start| Ok(bytes[start..bytes.len().min(start + PIECE_BYTES)].to_vec()));
    (headers, Body::from_stream(Delivery::new(pieces, share))).into_response()
}

async fn answer(
    backend: &Arc<Backend>,
    metric: Metric,
    mut parameters: Vec<(String, String)>,
) -> Result<(Vec<u8>, Arc<Share>), Error> {
    let of_go: Vec<_> = parameters
        .extract_if(.., |(name, _)| ["seconds", "gc", "debug"].contains(&&**name))
        .collect();
    let mut selection = Selection::default().with_metric(metric).with_parameters(&parameters)?;
    let query = &mut selection.query;
    let is_present =
        query.since.is_none() && query.until.is_none() && query.at.is_none() && !query.previous;
    let seconds = match of_go.iter().find(|(name, _)| name == "seconds") {
        Some((_, text)) => Some(
            text.parse().ok().filter(|seconds| (1..=MAX_SECONDS).contains(seconds)).ok_or_else(
                || Error::Invalid(format!("seconds: expected a number from 1 to {MAX_SECONDS}")),
            )?,
        ),
        None => (query.metric == Metric::Cpu).then_some(DEFAULT_CPU_SECONDS),
    };
    if let Some(seconds) = seconds.filter(|_| is_present) {
        // Whole ticks, ending by the time that the client expects.
        let start = tick_of(time::now());
        let [since, until] = [start, start + seconds].map(start_of);
        (query.since, query.until) = (Some(Time::Absolute(since)), Some(Time::Absolute(until)));
        tokio::time::sleep(Duration::from_millis(until.saturating_sub(time::now()))).await;
    }
    backend
        .ask(move |store| {
            let columns = selection.packed_profiles(&View::new(store)?);
            // A scraper must not be given the dead again and again, nor an error for a quiet host.
            let is_quiet = match &columns {
                Ok(columns) => !columns[0].header().traces.iter().any(|trace| trace.is_live()),
                Err(error) => matches!(error, Error::NotCovered(_)),
            };
            if is_quiet && parameters.is_empty() {
                return Ok(Pprof::empty(metric).compressed());
            }
            let bytes =
                Pprof::compress_packed(columns?, selection.query.metric, &mut store.charge(0)?)?;
            store.charge(bytes.len())?.keep();
            Ok(bytes)
        })
        .await
}
