//! Posts one profile to Pyroscope, and tells what its answer means.

use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, bail};
use axum::http::{HeaderName, HeaderValue};
use memtrace_tracer::https;

use super::request::Request;
use crate::serve::{Failure, Metrics};

const RETRY_PAUSES: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(2)];
const TIMEOUT: Duration = Duration::from_secs(20);
/// Pyroscope's default `ingestion_rate_mb`, at which a tenant's allowance fills up again.
const BYTES_PER_SECOND: f64 = (4 << 20) as f64;

pub(super) enum Verdict {
    /// The server has taken the profile, or never will.
    Settled,
    /// The server has answered 429, with this text. It may still take other profiles.
    OverLimit(String),
}

pub(super) struct Client {
    url: String,
    headers: Vec<(HeaderName, HeaderValue)>,
    agent: ureq::Agent,
    metrics: Arc<Metrics>,
}

impl Client {
    pub(super) fn new(
        url: String,
        headers: Vec<(HeaderName, HeaderValue)>,
        metrics: Arc<Metrics>,
    ) -> Self {
        let agent = ureq::Agent::config_builder()
            .tls_config(https::tls_config())
            .timeout_global(Some(TIMEOUT))
            .http_status_as_error(false)
            .max_redirects(0);
        Self { url, headers, agent: agent.build().into(), metrics }
    }

    /// Fails if the server would take no other profile either.
    pub(super) fn send(&self, request: &Request) -> Result<Verdict> {
        let mut pauses = RETRY_PAUSES.into_iter();
        // Our own last profile may have used up the allowance. After this long it has room for this one.
        let mut refill = Some(Duration::from_secs_f64(request.size() as f64 / BYTES_PER_SECOND));
        loop {
            let (status, problem) = match self.post(request.body()) {
                Ok((200..300, _)) => return Ok(Verdict::Settled),
                Ok((status, problem)) => (Some(status), problem),
                Err(error) => (None, https::explain(&error)),
            };
            if matches!(status, Some(400 | 413 | 422)) {
                self.metrics.count_failure(Failure::PushDropped);
                tracing::warn!("a profile is dropped because Pyroscope rejected it: {problem}");
                return Ok(Verdict::Settled);
            }
            self.metrics.count_failure(Failure::PushAttempt);
            let is_over_limit = status == Some(429);
            match if is_over_limit { refill.take() } else { pauses.next() } {
                Some(pause) => sleep(pause),
                None if is_over_limit => return Ok(Verdict::OverLimit(problem)),
                None => bail!("{problem}"),
            }
        }
    }

    /// Returns the status, and the answer in words.
    fn post(&self, body: &[u8]) -> Result<(u16, String), ureq::Error> {
        let request = self.agent.post(&self.url).content_type("application/proto");
        let request =
            self.headers.iter().fold(request, |request, (name, value)| request.header(name, value));
        let mut response = request.send(body)?;
        let text =
            response.body_mut().with_config().limit(2000).read_to_string().unwrap_or_default();
        let status = response.status();
        Ok((status.as_u16(), format!("the server answers {status} {}", text.trim().escape_debug())))
    }
}
