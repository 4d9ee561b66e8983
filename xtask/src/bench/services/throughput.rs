//! How much throughput a traced service loses, measured against an untraced twin that meets the same drift.

use std::thread::scope;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::time::ClockId;

use super::pair::{Pair, Schedule};
use super::tracer::Tracer;
use crate::bench::tools::Lab;

const ROUND: Duration = Duration::from_millis(500);
/// When the instances take turns, this much of a round is the twin's.
const TWIN_TURN: Duration = Duration::from_millis(125);
/// The number of rounds in the ten seconds over which the budget must hold.
const WINDOW: usize = 20;
/// No two instances are equally fast, so they are compared for this many rounds with no tracer, both
/// before it starts and after it ends.
const BASELINE: usize = 8;

/// The requests per second of both instances in one round.
#[derive(Clone, Copy)]
struct Round {
    subject: f64,
    twin: f64,
}

/// Losses and the overhead are shares.
pub(super) struct Throughput {
    pub(super) untraced: f64,
    pub(super) worst_loss: f64,
    pub(super) settled_loss: f64,
    pub(super) reported_overhead: f64,
}

/// Measures two windows, from the moment that the daemon is started. The second counts as settled.
pub(super) fn measure(lab: &Lab, pair: &mut Pair) -> Result<Throughput> {
    let mut baseline = rounds(pair, BASELINE)?;
    let tracer = Tracer::start(lab, pair.subject.pid(), &[])?;
    let traced = rounds(pair, 2 * WINDOW)?;
    let reported_overhead = tracer.overhead()?;
    drop(tracer);
    baseline.extend(rounds(pair, BASELINE)?);

    let untraced = baseline.iter().map(|round| round.subject).sum::<f64>() / baseline.len() as f64;
    ensure!(untraced > 0.0, "the untraced service answered nothing");
    let losses = losses(&baseline, &traced);
    let settled_loss = *losses.last().context("the load ran for less than ten seconds")?;
    let worst_loss = losses.into_iter().fold(settled_loss, f64::max);
    Ok(Throughput { untraced, worst_loss, settled_loss, reported_overhead })
}

fn rounds(pair: &mut Pair, count: usize) -> Result<Vec<Round>> {
    let own_time = || ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from);
    let (begun, used) = (Instant::now(), own_time()?);
    let rounds = (0..count).map(|_| round(pair)).collect();
    let busy = 100.0 * (own_time()? - used).div_duration_f64(begun.elapsed());
    if busy > 80.0 {
        eprintln!("the load generator took {busy:.0}% of a core, so it may be the bottleneck");
    }
    rounds
}

fn round(Pair { subject, twin, schedule }: &mut Pair) -> Result<Round> {
    match schedule {
        Schedule::SideBySide => scope(|scope| {
            let twin = scope.spawn(|| twin.load().closed_loop(ROUND));
            let subject = subject.load().closed_loop(ROUND)?;
            Ok(Round { subject, twin: twin.join().expect("a generator does not panic")? })
        }),
        Schedule::InTurns => Ok(Round {
            subject: subject.load().closed_loop(ROUND - TWIN_TURN)?,
            twin: twin.load().closed_loop(TWIN_TURN)?,
        }),
    }
}

/// The share of its throughput that the subject lost in every window, in order.
fn losses(baseline: &[Round], traced: &[Round]) -> Vec<f64> {
    let ratio = |rounds: &[Round]| {
        let sum = |rate: fn(&Round) -> f64| rounds.iter().map(rate).sum::<f64>();
        sum(|round| round.subject) / sum(|round| round.twin)
    };
    traced.windows(WINDOW).map(|window| 1.0 - ratio(window) / ratio(baseline)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const UNTRACED: Round = Round { subject: 50.0, twin: 40.0 };

    #[test]
    fn drift_that_both_meet_is_no_loss() {
        let drifted = |step| Round { subject: 5.0 * f64::from(step), twin: 4.0 * f64::from(step) };
        let losses = losses(&[UNTRACED], &Vec::from_iter((1..=40).map(drifted)));
        assert!(losses.iter().all(|loss| loss.abs() < 1e-9), "{losses:?}");
    }

    #[test]
    fn a_stall_of_a_second_costs_its_window_a_tenth() {
        let mut traced = [UNTRACED; 40];
        traced[..2].fill(Round { subject: 0.0, ..UNTRACED });
        let losses = losses(&[UNTRACED], &traced);
        assert!((losses[0] - 0.1).abs() < 1e-9);
        assert_eq!(losses.last(), Some(&0.0));
    }
}
