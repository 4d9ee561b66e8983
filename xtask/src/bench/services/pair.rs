//! Two instances of a service under the same limit, of which only one is ever traced.

use std::thread::available_parallelism;

use anyhow::Result;

use super::service::{Instance, Service};
use crate::bench::tools::Lab;

#[derive(Clone, Copy)]
pub(super) enum Schedule {
    SideBySide,
    /// The twin's turns are short, because the tracer would take a longer pause in the load for a
    /// process that has gone quiet.
    InTurns,
}

pub(super) struct Pair {
    pub(super) subject: Instance,
    pub(super) twin: Instance,
    pub(super) schedule: Schedule,
}

pub(super) fn start(lab: &Lab, service: Service, cores: Option<f64>) -> Result<Pair> {
    // Each turn begins with a fresh quota, which hides the throttling that a tight limit causes.
    // So the instances run at once if together they can take no more than half of the machine.
    let half_machine = available_parallelism()?.get() as f64 / 2.0;
    let both_fit = cores.is_some_and(|cores| 2.0 * cores <= half_machine);
    Ok(Pair {
        subject: Instance::start(lab, service, cores, "traced")?,
        twin: Instance::start(lab, service, cores, "twin")?,
        schedule: if both_fit { Schedule::SideBySide } else { Schedule::InTurns },
    })
}
