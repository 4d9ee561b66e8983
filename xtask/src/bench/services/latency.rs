//! The p99 latency of a traced service and of its untraced twin, measured so that both meet the same drift.

use std::thread::scope;
use std::time::Duration;

use anyhow::{Context, Result};

use super::pair::{Pair, Schedule};
use super::service::Instance;
use super::tracer::Tracer;
use crate::bench::tools::Lab;

/// How long the tracer has to adapt to the load before latencies count. It watches a process with time
/// to spare for three seconds before it moves that to the gate.
const SETTLING: Duration = Duration::from_secs(6);
/// How long latencies are then collected.
const MEASURED: Duration = Duration::from_secs(13);

/// When the instances take turns, these are their lengths.
const TRACED_SLICE: Duration = Duration::from_millis(600);
const TWIN_SLICE: Duration = Duration::from_millis(200);
/// An instance has cold caches when its turn begins, so this much load before each slice is not counted.
const LEAD_IN: Duration = Duration::from_millis(10);

/// The rate of requests that is half load for a service with this throughput and this limit. A request
/// costs more when it comes alone, so half of the throughput can take the whole quota. The rate is then
/// lowered until it takes about half.
pub(super) fn half_load(twin: &mut Instance, throughput: f64, cores: Option<f64>) -> Result<f64> {
    let Some(cores) = cores else { return Ok(throughput / 2.0) };
    (0..3).try_fold(throughput / 2.0, |rate, _| {
        Ok(rate * (cores / 2.0 / twin.cores_at(rate)?).min(1.0))
    })
}

/// Traces the subject, and returns its p99 and that of the twin, each at `rate` requests per second.
pub(super) fn p99s(lab: &Lab, pair: &mut Pair, rate: f64) -> Result<(Duration, Duration)> {
    let Pair { subject, twin, schedule } = pair;
    let mut tracer = Tracer::start(lab, subject.pid(), &[])?;
    tracer.wait_until_attached()?;
    let [mut traced, mut untraced] = match schedule {
        Schedule::SideBySide => side_by_side(subject, twin, rate)?,
        Schedule::InTurns => in_turns(subject, twin, rate)?,
    };
    tracer.overhead().context("the trace did not last while latency was measured")?;
    Ok((percentile(&mut traced, 99), percentile(&mut untraced, 99)))
}

fn side_by_side(
    subject: &mut Instance,
    twin: &mut Instance,
    rate: f64,
) -> Result<[Vec<Duration>; 2]> {
    scope(|scope| {
        let untraced = scope.spawn(|| latencies(twin, rate, SETTLING, MEASURED));
        let traced = latencies(subject, rate, SETTLING, MEASURED)?;
        Ok([traced, untraced.join().expect("the twin's generator does not panic")?])
    })
}

fn in_turns(subject: &mut Instance, twin: &mut Instance, rate: f64) -> Result<[Vec<Duration>; 2]> {
    subject.load().open_loop(rate, SETTLING)?;
    let (mut traced, mut untraced) = (Vec::new(), Vec::new());
    for _ in 0..MEASURED.as_millis() / (TRACED_SLICE + TWIN_SLICE).as_millis() {
        traced.extend(latencies(subject, rate, LEAD_IN, TRACED_SLICE)?);
        untraced.extend(latencies(twin, rate, LEAD_IN, TWIN_SLICE)?);
    }
    Ok([traced, untraced])
}

fn latencies(
    instance: &mut Instance,
    rate: f64,
    skipped: Duration,
    counted: Duration,
) -> Result<Vec<Duration>> {
    instance.load().open_loop(rate, skipped)?;
    instance.load().open_loop(rate, counted)
}

pub(super) fn percentile(latencies: &mut [Duration], percent: usize) -> Duration {
    let rank = latencies.len() * percent / 100;
    *latencies.select_nth_unstable(rank).1
}
