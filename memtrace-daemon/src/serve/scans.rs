//! Scans a heap when a client asks for that, one at a time, and streams its progress.

use std::ops::ControlFlow;
use std::sync::Arc;

use memtrace_api::{survey_messages, v1};
use memtrace_profile::query::ScanRequest;
use memtrace_profile::survey::heap::Progress;
use memtrace_tracer::{ScanFailure, return_free_memory, scan_now};
use tokio::sync::{Semaphore, mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use super::known::Known;
use super::room::ROOM;

static TURN: Semaphore = Semaphore::const_new(1);

pub(super) type Messages = ReceiverStream<Result<v1::ScanMessage, Status>>;

/// The scan goes on for as long as its client keeps the stream.
pub(super) async fn start(request: ScanRequest, known: Arc<Known>) -> Result<Messages, Status> {
    let turn = TURN.try_acquire().map_err(|_| {
        Status::resource_exhausted(
            "another scan of a heap is under way. Try again when it has ended",
        )
    })?;
    // A scan takes the memory of a large answer, so those wait for it as they wait for each other.
    let room = ROOM.wait_for_turn().await;
    // One place is kept for the result, so that a client which has stalled never holds up the scan.
    let (sender, receiver) = mpsc::channel(2);
    let last =
        sender.clone().try_reserve_owned().map_err(|error| Status::internal(error.to_string()))?;
    tokio::task::spawn_blocking(move || {
        let observer = |progress: Progress| {
            let message = v1::ScanMessage { progress: Some(progress.into()), result: None };
            let _ = sender.try_send(Ok(message));
            if sender.is_closed() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        let series = scan_now(&request, &*known, &observer).inspect(|series| known.keep(series));
        return_free_memory();
        drop((room, turn));
        let result = series.map(|series| survey_messages(vec![series]).next());
        last.send(
            result.map(|result| v1::ScanMessage { progress: None, result }).map_err(status_of),
        );
    });
    Ok(ReceiverStream::new(receiver))
}

fn status_of(error: anyhow::Error) -> Status {
    let code =
        if error.is::<ScanFailure>() { Status::failed_precondition } else { Status::not_found };
    code(format!("{error:#}"))
}
