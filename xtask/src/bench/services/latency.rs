//! The p99 latency of a traced service and of its untraced twin, measured so that both meet the same drift.

use std::thread::{available_parallelism, scope};
use std::time::Duration;

use anyhow::{Context, Result};

use super::service::Instance;
use super::tracer::Tracer;
use crate::bench::tools::Lab;

/// How long the tracer has to adapt to the load before latencies count.
const SETTLING: Duration = Duration::from_secs(3);
/// How long latencies are then collected.
const MEASURED: Duration = Duration::from_secs(13);

/// When the instances take turns, these are their lengths. The twin's are short, because the tracer
/// would take a longer pause in the load for a process that has gone quiet.
const TRACED_SLICE: Duration = Duration::from_millis(600);
const TWIN_SLICE: Duration = Duration::from_millis(200);
/// An instance has cold caches when its turn begins, so this much load before each slice is not counted.
const LEAD_IN: Duration = Duration::from_millis(10);

/// Traces `subject`, and returns its p99 and that of `twin`, each at `rate` requests per second.
/// Both are limited to `cores`.
pub(super) fn p99s(
    lab: &Lab,
    subject: &mut Instance,
    twin: &mut Instance,
    cores: Option<f64>,
    rate: f64,
) -> Result<(Duration, Duration)> {
    let mut tracer = Tracer::start(lab, subject.pid())?;
    tracer.wait_until_attached()?;
    // Each turn begins with a fresh quota, which hides the throttling that a tight limit causes.
    // So the instances run at once if together they can take no more than half of the machine.
    let half_machine = available_parallelism()?.get() as f64 / 2.0;
    let [traced, untraced] = if cores.is_some_and(|cores| 2.0 * cores <= half_machine) {
        side_by_side(subject, twin, rate)?
    } else {
        in_turns(subject, twin, rate)?
    };
    tracer.overhead().context("the trace did not last while latency was measured")?;
    Ok((p99(traced), p99(untraced)))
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

fn p99(mut latencies: Vec<Duration>) -> Duration {
    let rank = latencies.len() * 99 / 100;
    *latencies.select_nth_unstable(rank).1
}
