//! One measurement of one service under one limit: first its throughput, then its latency.

use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::time::ClockId;

use super::latency;
use super::load::BUCKET;
use super::loss::{self, mean};
use super::service::{Instance, Service};
use super::tracer::Tracer;
use crate::bench::tools::Lab;

/// How long the untraced throughput is measured, both before the tracer starts and after it ends.
const BASELINE: Duration = Duration::from_millis(3500);
/// How long the traced throughput is measured. The last ten seconds of it count as settled.
const TRACED: Duration = Duration::from_secs(20);
/// An instance that has rested has a whole quota in hand, so this many buckets at first are not counted.
const SKIPPED: u32 = 2;

/// Returns the figures of a row, in the order and the units of the table's columns.
pub(super) fn run(lab: &Lab, service: Service, cores: Option<f64>) -> Result<[f64; 6]> {
    let mut subject = Instance::start(lab, service, cores, "traced")?;
    let before = baseline(&mut subject)?;
    let (traced, overhead) = traced_throughput(lab, &mut subject)?;
    let after = baseline(&mut subject)?;
    let untraced = mean(&before).midpoint(mean(&after));
    ensure!(untraced > 0.0, "the untraced service answered nothing");
    let losses = loss::by_window(&before, &traced, &after);
    let settled = *losses.last().context("the load ran for less than ten seconds")?;
    let worst = losses.into_iter().fold(settled, f64::max);

    let mut twin = Instance::start(lab, service, cores, "twin")?;
    let (traced_p99, twin_p99) =
        latency::p99s(lab, &mut subject, &mut twin, cores, untraced / 2.0)?;
    Ok([
        untraced,
        100.0 * worst,
        100.0 * settled,
        100.0 * overhead,
        1e6 * twin_p99.as_secs_f64(),
        traced_p99.div_duration_f64(twin_p99),
    ])
}

/// The untraced rate in each bucket. Warns if the generator may have been what limited it.
fn baseline(instance: &mut Instance) -> Result<Vec<f64>> {
    let own_time = || ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from);
    let (begun, used) = (Instant::now(), own_time()?);
    let mut rates = instance.load().closed_loop(|time| time < BASELINE + SKIPPED * BUCKET)?;
    let busy = 100.0 * (own_time()? - used).div_duration_f64(begun.elapsed());
    if busy > 80.0 {
        eprintln!("the load generator took {busy:.0}% of a core, so it may be the bottleneck");
    }
    Ok(rates.split_off(SKIPPED as usize))
}

/// The rate in each bucket from the daemon's start on, and the overhead that it reports at the end.
fn traced_throughput(lab: &Lab, instance: &mut Instance) -> Result<(Vec<f64>, f64)> {
    let pid = instance.pid();
    scope(|scope| {
        let tracing = scope.spawn(|| {
            sleep(SKIPPED * BUCKET);
            let tracer = Tracer::start(lab, pid)?;
            sleep(TRACED);
            // The load goes on during this query, but its buckets are no longer counted.
            tracer.overhead().map(|overhead| (tracer, overhead))
        });
        let rates = instance.load().closed_loop(|_| !tracing.is_finished());
        let (_tracer, overhead) = tracing.join().expect("the tracer's thread does not panic")?;
        let counted = (TRACED.as_millis() / BUCKET.as_millis()) as usize;
        Ok((rates?.into_iter().skip(SKIPPED as usize).take(counted).collect(), overhead))
    })
}
