//! What tracing with no option costs a service, as its clients see it: throughput and p99 latency.

pub(super) mod gate_latency;
mod latency;
mod load;
mod pair;
mod service;
mod throughput;
mod tracer;

use anyhow::{Context, Result};

use self::service::Service;
use super::table::{Spread, Table};
use super::tools::Lab;
use crate::{install, programs};

const SERVICES: [(&str, Service); 4] = [
    ("redis", Service::Redis),
    ("nginx", Service::Nginx),
    ("JVM", Service::Jvm),
    ("mapper", Service::Mapper),
];

const LIMITS: [(&str, Option<f64>); 3] =
    [("no limit", None), ("1 core", Some(1.0)), ("0.2 cores", Some(0.2))];

/// Installs and builds the services, other than redis, which another suite needs too.
pub(super) fn prepare() -> Result<()> {
    install::debian_packages(&["libnetty-java", "openjdk-17-jdk"])?;
    programs::build(&["mapper", "java/libleak.so"])?;
    // Installing nginx would start it as a system service, so its package is only unpacked.
    // Since Debian 12, the binary of `nginx-light` is in the package `nginx`.
    programs::link(&install::unpacked_package("nginx", || Ok("nginx".to_owned()))?)
}

/// Measures the rows whose names hold `only`.
pub(super) fn run(lab: &Lab, only: &str) -> Result<Vec<Table>> {
    let rows: Vec<_> = SERVICES
        .into_iter()
        .flat_map(|(name, service)| {
            LIMITS.map(|(limit, cores)| (format!("{name}, {limit}"), service, cores))
        })
        .filter(|(name, ..)| name.contains(only))
        .collect();
    if rows.is_empty() {
        eprintln!("no row of `services` holds `{only}`: their names are like `redis, 1 core`");
        return Ok(Vec::new());
    }
    let columns = [
        "Untraced, requests/s",
        "Loss in the worst 10 s, %",
        "Settled loss, %",
        "Reported overhead, %",
        "Untraced p99, µs",
        "p99, traced over untraced",
    ];
    let mut table = Table::new("Service", &columns);
    for (name, service, cores) in rows {
        let mut columns = [(); 6].map(|()| Spread::default());
        for _ in 0..lab.runs {
            let figures = trial(lab, service, cores).context(name.clone())?;
            columns.iter_mut().zip(figures).for_each(|(column, figure)| column.add(figure));
        }
        table.add(&name, &columns);
    }
    Ok(vec![table])
}

/// Returns the figures of a row, in the order and the units of the table's columns.
fn trial(lab: &Lab, service: Service, cores: Option<f64>) -> Result<[f64; 6]> {
    let mut pair = pair::start(lab, service, cores)?;
    let throughput = throughput::measure(lab, &mut pair)?;
    let rate = latency::half_load(&mut pair.twin, throughput.untraced, cores)?;
    let (traced_p99, twin_p99) = latency::p99s(lab, &mut pair, rate)?;
    Ok([
        throughput.untraced,
        100.0 * throughput.worst_loss,
        100.0 * throughput.settled_loss,
        100.0 * throughput.reported_overhead,
        1e6 * twin_p99.as_secs_f64(),
        traced_p99.div_duration_f64(twin_p99),
    ])
}
