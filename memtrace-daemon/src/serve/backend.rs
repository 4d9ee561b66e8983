//! The parts of the daemon that the gRPC and HTTP services share.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use memtrace_profile::store::Reader;
use memtrace_profile::{Error, Result};
use memtrace_tracer::{Freshness, Policy, TracerHandle};
use tokio::sync::Semaphore;

use super::fresh::FreshSurveys;
use super::known::Known;
use super::metrics::Metrics;
use super::room::{ROOM, Share};
use super::watch::Feed;

/// A query waits this long for the present tick, and then answers from the last with [`BEHIND`].
const FRESHNESS_WAIT: Duration = Duration::from_secs(30);
const BEHIND: &str = "memtraced is behind, so the latest changes are missing. Ask again in a moment; \
    if this lasts, see its log";
/// Each query takes a thread and a connection to the store, so only this many run at once and the rest wait.
static QUERIES: Semaphore = Semaphore::const_new(4);

/// What every service answers from.
pub(crate) struct Backend {
    pub(crate) store: PathBuf,
    /// Whether ticks are waiting in memory because the disk would not take them.
    pub(crate) is_store_behind: Arc<AtomicBool>,
    pub(crate) tracer: TracerHandle,
    pub(crate) known: Arc<Known>,
    pub(crate) fresh: FreshSurveys,
    pub(crate) feed: Feed,
    pub(crate) metrics: Arc<Metrics>,
    /// How a process is traced when a client asks for it with `StartTrace`.
    pub(crate) policy: Policy,
}

impl Backend {
    /// Puts a question to the store, once the tracer has stored all that it has seen so far.
    ///
    /// The store is let go before the answer is sent, so a slow client pins nothing in it. The share
    /// stands for the answer's memory, and is to be kept until that has been sent. A question whose
    /// answer is large may be put twice.
    pub(super) async fn ask<T: Send + 'static>(
        self: &Arc<Self>,
        question: impl FnOnce(&Reader) -> Result<T> + Clone + Send + Sync + 'static,
    ) -> Result<(T, Arc<Share>)> {
        ROOM.admit(move |share| Arc::clone(self).build(question.clone(), share)).await
    }

    async fn build<T: Send + 'static>(
        self: Arc<Self>,
        question: impl FnOnce(&Reader) -> Result<T> + Send + 'static,
        share: Arc<Share>,
    ) -> Result<T> {
        let permit = QUERIES.acquire().await;
        let answer = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            let is_behind = self.tracer.flush(FRESHNESS_WAIT) == Freshness::Behind
                || self.is_store_behind.load(SeqCst);
            let reader = Reader::beside_writer(&self.store)?.with_meter(share);
            question(&if is_behind { reader.with_notice(BEHIND) } else { reader })
        });
        answer.await.map_err(|error| Error::Unavailable(error.to_string()))?
    }
}
