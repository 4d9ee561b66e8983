//! Sends heap and CPU profiles to Pyroscope, from the store, so that an outage only delays them.

mod backlog;
mod client;
mod request;

use std::collections::HashSet;
use std::fs;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::thread::{self, sleep};
use std::time::Duration;

use anyhow::Result;
use axum::http::{HeaderName, HeaderValue, Uri};
use memtrace_profile::profile::Metric;
use memtrace_profile::query::Filter;
use memtrace_profile::store::Reader;
use memtrace_profile::time::{self, Tick, period_of, tick_of};
use memtrace_profile::trace::Summary;
use memtrace_profile::units::parse_duration;
use memtrace_profile::{Error, Source};
use tokio::runtime::{self, Runtime};

use self::backlog::{Backlog, Series};
use self::client::{Client, Verdict};
use crate::history::History;
use crate::serve::{Failure, Metrics, ROOM};

const ROUTE: &str = "/push.v1.PusherService/Push";
/// Pyroscope refuses what is more than an hour old.
const MAX_AGE_SECONDS: u32 = 3300;

#[derive(clap::Args)]
#[command(next_help_heading = "Pushing")]
#[group(id = "pushing")]
pub(crate) struct Options {
    /// Send heap and CPU profiles to this Pyroscope server, such as `http://pyroscope:4040`
    #[arg(long, value_name = "URL", value_parser = url)]
    push: Option<String>,
    /// How often to send profiles; rounded up to a power of two seconds, so 10s becomes 16s
    #[arg(long, value_name = "TIME", default_value = "16s", value_parser = parse_duration)]
    push_interval: Duration,
    /// The Pyroscope tenant, which is sent in the X-Scope-OrgID header
    #[arg(long, value_name = "ID")]
    push_tenant: Option<HeaderValue>,
    /// An HTTP header to send with each push, such as 'Authorization: Bearer TOKEN'; may be
    /// repeated
    ///
    /// Other users can see a command line with `ps`, so put a secret in MEMTRACED_PUSH_HEADER or in
    /// the config file.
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
    parsed.ok_or("expected a header such as 'Authorization: Bearer TOKEN'")
}

struct Pusher {
    client: Client,
    store: PathBuf,
    /// The pusher waits in this for its turn, when a profile is large.
    runtime: Runtime,
    stored_until: Arc<AtomicU32>,
    metrics: Arc<Metrics>,
    /// The profiles of the current window that have arrived, so that a retry does not send them twice.
    sent: HashSet<Series>,
    backlog: Backlog,
}

pub(crate) fn start(options: Options, history: &History, metrics: Arc<Metrics>) -> Result<()> {
    let Some(url) = options.push else { return Ok(()) };
    let mut headers = options.push_header;
    headers.extend(
        options.push_tenant.map(|tenant| (HeaderName::from_static("x-scope-orgid"), tenant)),
    );
    let pusher = Pusher {
        client: Client::new(url, headers, Arc::clone(&metrics)),
        store: history.path.clone(),
        runtime: runtime::Builder::new_current_thread().build()?,
        stored_until: Arc::clone(&history.stored_until),
        metrics,
        sent: HashSet::new(),
        backlog: Backlog::default(),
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

fn now() -> Tick {
    tick_of(time::now())
}

impl Pusher {
    fn run(mut self, interval: u32) {
        let [cursor_file, backlog_file] =
            ["pushed-until", "push-backlog"].map(|name| self.store.with_file_name(name));
        let read = |file| fs::read_to_string(file).unwrap_or_default();
        self.backlog = Backlog::parse(&read(&backlog_file));
        // The first tick began while the daemon was starting.
        let stored = read(&cursor_file).trim().parse().map(Tick);
        let mut cursor = stored.unwrap_or_else(|_| now() - 60).min(now());
        let mut is_away = false;
        loop {
            let window = window(cursor, interval, now());
            let is_stored = window.end <= Tick(self.stored_until.load(SeqCst));
            if is_stored && window.start > cursor {
                self.metrics.count_failure(Failure::PushDropped);
                (cursor, self.sent) = (window.start, HashSet::new());
            }
            // The series that are on time go first, so that those which are held back cannot delay them.
            let outcome = match is_stored {
                true => self.send_window(&window).map(|()| {
                    (cursor, self.sent) = (window.end, HashSet::new());
                    true
                }),
                false => self.catch_up(cursor, interval),
            };
            if !matches!(outcome, Ok(false)) {
                // Without these, a restart only skips what was waiting.
                let _ = fs::write(&backlog_file, self.backlog.to_string());
                let _ = fs::write(&cursor_file, cursor.0.to_string());
            }
            match outcome {
                Ok(true) => is_away = false,
                Ok(false) => sleep(Duration::from_secs(1)),
                Err(error) => {
                    if !std::mem::replace(&mut is_away, true) {
                        tracing::warn!(
                            "cannot push profiles to Pyroscope: {error:#}. memtraced keeps trying, \
                             and will then send what was missed, up to the last hour"
                        );
                    }
                    sleep(Duration::from_secs(interval.into()));
                }
            }
        }
    }

    /// Sends the window of each series that is not held back.
    fn send_window(&mut self, window: &Range<Tick>) -> Result<()> {
        for summary in self.ask(|store| store.status(&Filter::default()))? {
            for metric in [Metric::InuseSpace, Metric::Cpu] {
                let series = (summary.trace.id, metric);
                if self.sent.contains(&series) || self.backlog.holds(series) {
                    continue;
                }
                match self.send(&summary, metric, window)? {
                    Verdict::Settled => _ = self.sent.insert(series),
                    Verdict::OverLimit(problem) => {
                        if self.backlog.is_empty() {
                            tracing::warn!(
                                "profiles of {} are held back by a Pyroscope rate limit: \
                                 {problem}. memtraced retries them for up to an hour. If this \
                                 continues, raise that limit in Pyroscope",
                                summary.trace
                            );
                        }
                        self.backlog.hold(series, window.start);
                    }
                }
            }
        }
        Ok(())
    }

    /// Sends one window of each held series that is due. The others have been sent up to `goal`.
    /// Returns whether the backlog has changed.
    fn catch_up(&mut self, goal: Tick, interval: u32) -> Result<bool> {
        let mut due = self.backlog.due();
        // History may have merged into a period that reaches past the goal, which must then move first.
        due.retain(|&(_, cursor)| cursor >= goal || window(cursor, interval, now()).end <= goal);
        if due.is_empty() {
            return Ok(false);
        }
        let summaries = self.ask(|store| store.status(&Filter::default()))?;
        for (series @ (trace, metric), cursor) in due {
            let summary = summaries.iter().find(|summary| summary.trace.id == trace);
            let Some(summary) = summary.filter(|_| cursor < goal) else {
                self.backlog.release(series);
                continue;
            };
            let window = window(cursor, interval, now());
            if window.start > cursor && request::overlaps(summary, &(cursor..window.start)) {
                self.metrics.count_failure(Failure::PushDropped);
            }
            match self.send(summary, metric, &window)? {
                Verdict::Settled if window.end >= goal => self.backlog.release(series),
                Verdict::Settled => self.backlog.advance(series, window.end),
                Verdict::OverLimit(_) => self.backlog.hold(series, window.start),
            }
        }
        Ok(true)
    }

    /// Sends a trace's profile of one window, if it has one.
    fn send(&self, summary: &Summary, metric: Metric, window: &Range<Tick>) -> Result<Verdict> {
        if !request::overlaps(summary, window) {
            return Ok(Verdict::Settled);
        }
        match self.ask(|store| request::build(store, summary, window, metric)) {
            Ok(Some(request)) => self.client.send(&request),
            Ok(None) => Ok(Verdict::Settled),
            // To try again would only hold up the profiles of the other traces.
            Err(Error::Invalid(_)) => {
                self.metrics.count_failure(Failure::PushDropped);
                tracing::warn!(
                    "a profile of trace {} is dropped instead of pushed: it has too many stacks \
                     for memtraced's memory limit. Raise that limit, or sample less often with \
                     --sample SIZE",
                    summary.trace.id
                );
                Ok(Verdict::Settled)
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Reads the store within the memory that all queries share. A request is at most a few MiB, so
    /// it holds no share while it waits for the server.
    fn ask<T>(&self, question: impl Fn(&Reader) -> Result<T, Error>) -> Result<T, Error> {
        let build = |share| question(&Reader::beside_writer(&self.store)?.with_meter(share));
        let answer = self.runtime.block_on(ROOM.admit(|share| std::future::ready(build(share))));
        answer.map(|(answer, _)| answer)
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
