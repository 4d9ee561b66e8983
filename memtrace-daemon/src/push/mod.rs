//! Sends heap and CPU profiles to Pyroscope, from the store, so that an outage only delays them.

mod request;

use std::collections::HashSet;
use std::fs;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::thread::{self, sleep};
use std::time::Duration;

use anyhow::{Result, bail};
use axum::http::{HeaderName, HeaderValue, Uri};
use memtrace_profile::profile::Metric;
use memtrace_profile::query::Filter;
use memtrace_profile::store::Reader;
use memtrace_profile::time::{self, Tick, period_of, tick_of};
use memtrace_profile::trace::TraceId;
use memtrace_profile::units::parse_duration;
use memtrace_profile::{Error, Source};
use tokio::runtime::{self, Runtime};

use crate::history::History;
use crate::serve::{Failure, Metrics, ROOM};

const ROUTE: &str = "/push.v1.PusherService/Push";
/// Pyroscope refuses what is more than an hour old.
const MAX_AGE_SECONDS: u32 = 3300;

const RETRY_PAUSES: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(2)];
const TIMEOUT: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
#[command(next_help_heading = "Pushing")]
#[group(id = "pushing")]
pub(crate) struct Options {
    /// Send heap and CPU profiles to this Pyroscope server
    #[arg(long, value_name = "URL", value_parser = url)]
    push: Option<String>,
    /// How often; rounded up to a power of two seconds, as the periods of history are
    #[arg(long, value_name = "TIME", default_value = "16s", value_parser = parse_duration)]
    push_interval: Duration,
    /// Sent as X-Scope-OrgID
    #[arg(long, value_name = "ID")]
    push_tenant: Option<HeaderValue>,
    /// Such as 'Authorization: Bearer TOKEN'. Prefer its variable or the config file, which `ps` does not show
    #[arg(long, value_name = "NAME: VALUE", value_parser = header)]
    push_header: Vec<(HeaderName, HeaderValue)>,
}

fn url(text: &str) -> Result<String, &'static str> {
    match text.parse::<Uri>().as_ref().map(|uri| (uri.scheme_str(), uri.host())) {
        Ok((Some("http" | "https"), Some(_))) => {
            Ok(format!("{}{ROUTE}", text.trim_end_matches(ROUTE).trim_end_matches('/')))
        }
        _ => Err("expected a URL such as http://pyroscope:4040"),
    }
}

fn header(text: &str) -> Result<(HeaderName, HeaderValue), &'static str> {
    let parsed = text
        .split_once(':')
        .and_then(|(name, value)| Some((name.trim().parse().ok()?, value.trim().parse().ok()?)));
    parsed.ok_or("expected a name, a colon and a value")
}

struct Pusher {
    url: String,
    headers: Vec<(HeaderName, HeaderValue)>,
    agent: ureq::Agent,
    store: PathBuf,
    /// The pusher waits in this for its turn, when a profile is large.
    runtime: Runtime,
    stored_until: Arc<AtomicU32>,
    metrics: Arc<Metrics>,
    /// The profiles of the current window that have arrived, so that a retry does not send them twice.
    sent: HashSet<(TraceId, Metric)>,
}

pub(crate) fn start(options: Options, history: &History, metrics: Arc<Metrics>) -> Result<()> {
    let Some(url) = options.push else { return Ok(()) };
    let mut headers = options.push_header;
    headers.extend(
        options.push_tenant.map(|tenant| (HeaderName::from_static("x-scope-orgid"), tenant)),
    );
    let agent = ureq::Agent::config_builder()
        .timeout_global(Some(TIMEOUT))
        .http_status_as_error(false)
        .max_redirects(0);
    let pusher = Pusher {
        url,
        headers,
        agent: agent.build().into(),
        store: history.path.clone(),
        runtime: runtime::Builder::new_current_thread().build()?,
        stored_until: Arc::clone(&history.stored_until),
        metrics,
        sent: HashSet::new(),
    };
    let interval = (options.push_interval.as_secs().clamp(1, 256) as u32).next_power_of_two();
    thread::Builder::new().name("push".into()).spawn(move || pusher.run(interval))?;
    Ok(())
}

/// The first whole window from `cursor` on, in the periods that history has `now`.
fn window(cursor: Tick, interval: u32, now: Tick) -> Range<Tick> {
    let boundary = |tick: Tick| match period_of(tick, now) {
        (start, width) if start < tick => start + width,
        _ => tick,
    };
    let start = boundary(cursor.max(now - MAX_AGE_SECONDS));
    start..boundary(start.round_down(interval) + interval)
}

impl Pusher {
    fn run(mut self, interval: u32) {
        let (file, now) = (self.store.with_file_name("pushed-until"), || tick_of(time::now()));
        let stored =
            fs::read_to_string(&file).ok().and_then(|text| text.trim().parse().ok().map(Tick));
        // The first tick began while the daemon was starting.
        let mut cursor = stored.unwrap_or_else(|| now() - 60).min(now());
        let mut is_away = false;
        loop {
            let window = window(cursor, interval, now());
            if window.end > Tick(self.stored_until.load(SeqCst)) {
                sleep(Duration::from_secs(1));
                continue;
            }
            if window.start > cursor {
                self.metrics.count_failure(Failure::PushDropped);
                (cursor, self.sent) = (window.start, HashSet::new());
            }
            match self.send_window(&window) {
                Ok(()) => {
                    (cursor, self.sent, is_away) = (window.end, HashSet::new(), false);
                    // Without it, a restart only skips what was waiting.
                    let _ = fs::write(&file, cursor.0.to_string());
                }
                Err(error) => {
                    if !std::mem::replace(&mut is_away, true) {
                        tracing::warn!(
                            "cannot push: {error:#}. It will catch up, with at most the last hour"
                        );
                    }
                    sleep(Duration::from_secs(interval.into()));
                }
            }
        }
    }

    fn send_window(&mut self, window: &Range<Tick>) -> Result<()> {
        for summary in self.ask(|store| store.status(&Filter::default()))? {
            for metric in [Metric::InuseSpace, Metric::Cpu] {
                let key = (summary.trace.id, metric);
                if self.sent.contains(&key) || !request::overlaps(&summary, window) {
                    continue;
                }
                match self.ask(|store| request::body(store, &summary, window, metric)) {
                    Ok(Some(body)) => self.send(&body)?,
                    Ok(None) => continue,
                    // To try again would only hold up the profiles of the other traces.
                    Err(Error::Invalid(_)) => {
                        self.metrics.count_failure(Failure::PushDropped);
                        tracing::warn!(
                            "a profile of trace {} is dropped: it has too many stacks for \
                             memtraced's memory limit. Raise that, or sample less often",
                            summary.trace.id
                        );
                    }
                    Err(error) => return Err(error.into()),
                }
                self.sent.insert(key);
            }
        }
        Ok(())
    }

    /// Reads the store within the memory that all queries share. A request is at most a few MiB, so
    /// it holds no share while it waits for the server.
    fn ask<T>(&self, question: impl Fn(&Reader) -> Result<T, Error>) -> Result<T, Error> {
        let build = |share| question(&Reader::beside_writer(&self.store)?.with_meter(share));
        let answer = self.runtime.block_on(ROOM.admit(|share| std::future::ready(build(share))));
        answer.map(|(answer, _)| answer)
    }

    /// Succeeds too when the server will never take this profile.
    fn send(&self, body: &[u8]) -> Result<()> {
        let mut pauses = RETRY_PAUSES.into_iter();
        loop {
            let request = self.agent.post(&self.url).content_type("application/proto");
            let request = self
                .headers
                .iter()
                .fold(request, |request, (name, value)| request.header(name, value));
            let problem = match request.send(body) {
                Ok(response) if response.status().is_success() => return Ok(()),
                Ok(mut response) => {
                    let text = response
                        .body_mut()
                        .with_config()
                        .limit(2000)
                        .read_to_string()
                        .unwrap_or_default();
                    let problem = format!(
                        "the server answers {} {}",
                        response.status(),
                        text.trim().escape_debug()
                    );
                    if matches!(response.status().as_u16(), 400 | 413 | 422) {
                        self.metrics.count_failure(Failure::PushDropped);
                        tracing::warn!("a profile is dropped: {problem}");
                        return Ok(());
                    }
                    problem
                }
                Err(error) => error.to_string(),
            };
            self.metrics.count_failure(Failure::PushAttempt);
            match pauses.next() {
                Some(pause) => sleep(pause),
                None => bail!("{problem}"),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn catching_up_goes_by_whole_periods_with_no_gap_and_nothing_too_old() {
        let now = Tick(1_800_000_123);
        let mut next = window(Tick::MIN, 16, now);
        assert!(now.since(next.start) <= MAX_AGE_SECONDS);
        while next.end < now {
            assert!([next.start, next.end].iter().all(|&tick| period_of(tick, now).0 == tick));
            let end = next.end;
            next = window(end, 16, now);
            assert!(next.start == end && next.end.since(next.start) >= 16);
        }
    }
}
