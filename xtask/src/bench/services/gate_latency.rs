//! What the gate does to redis's latency. One server is traced and let go by turns, since no two servers
//! are equally fast, and an untraced twin would share the cores with the daemon too.

use std::time::Duration;

use anyhow::{Context, Result};

use super::latency::percentile;
use super::service::{Instance, Service};
use super::tracer::Tracer;
use crate::bench::table::{Spread, Table};
use crate::bench::tools::Lab;

/// Each slice holds one of the daemon's ticks. The machine itself stalls now and then, so a run's figure is
/// the median of its slices.
const SLICE: Duration = Duration::from_secs(1);
const SLICES_IN_A_TURN: usize = 5;
const TURNS: usize = 6;
/// The costs that are paid once are over after this long.
const SETTLING: Duration = Duration::from_secs(3);
const PERCENTILES: [usize; 2] = [50, 99];
/// The later ones show what each kind of sample adds.
const OPTIONS: [&str; 3] = ["--gate", "--gate --sample 64MiB", "--gate --sample 64MiB --cpu-hz 0"];

pub(in crate::bench) fn run(lab: &Lab) -> Result<Vec<Table>> {
    let mut untraced: [Spread; 2] = Default::default();
    let mut ratios: [[Spread; 2]; OPTIONS.len()] = Default::default();
    for _ in 0..lab.runs {
        let mut redis = Instance::start(lab, Service::Redis, None, "latency")?;
        let rate = redis.load().closed_loop(SETTLING)? / 2.0;
        let mut plain: [Spread; 2] = Default::default();
        let mut traced: [[Spread; 2]; OPTIONS.len()] = Default::default();
        for _ in 0..TURNS {
            measure(&mut redis, rate, &mut plain)?;
            for (options, traced) in OPTIONS.iter().zip(&mut traced) {
                let options: Vec<&str> = options.split(' ').collect();
                let mut tracer = Tracer::start(lab, redis.pid(), &options)?;
                redis.load().open_loop(rate, SETTLING)?;
                tracer.wait_until_attached()?;
                measure(&mut redis, rate, traced)?;
                tracer.overhead().context("the trace did not last while latency was measured")?;
            }
        }
        for (index, plain) in plain.iter().map(Spread::median).enumerate() {
            untraced[index].add(plain);
            for (ratios, traced) in ratios.iter_mut().zip(&traced) {
                ratios[index].add(traced[index].median() / plain);
            }
        }
    }
    let mut table = Table::new("redis's latency", &["median", "p99"]);
    table.add("untraced, µs", &untraced);
    for (options, ratios) in OPTIONS.iter().zip(&ratios) {
        table.add(&format!("with `{options}`, over untraced"), ratios);
    }
    Ok(vec![table])
}

/// Adds each slice's percentiles, in microseconds.
fn measure(redis: &mut Instance, rate: f64, figures: &mut [Spread; 2]) -> Result<()> {
    for _ in 0..SLICES_IN_A_TURN {
        let mut latencies = redis.load().open_loop(rate, SLICE)?;
        for (figure, rank) in figures.iter_mut().zip(PERCENTILES) {
            figure.add(1e6 * percentile(&mut latencies, rank).as_secs_f64());
        }
    }
    Ok(())
}
