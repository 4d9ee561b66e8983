//! The governor, against a model of a process whose speed depends on what is decided.

use std::time::{Duration, Instant};

use proptest::prelude::*;

use super::usage::WINDOW;
use super::*;
use crate::model::{Budget, Sampling};

/// What a process does, and what each unit of its work costs while nothing is throttled.
#[derive(Clone, Copy, Debug, Default)]
struct Load {
    /// The share of a core that its own work would take, if it could have that.
    demand: f64,
    /// Each of the two kinds of direct probe costs this much.
    probes: f64,
    gate: f64,
    /// The size of each block that it allocates.
    block: u64,
    mappings: f64,
    cpu_samples: f64,
    cpu_timers: f64,
}

const FLAT_OUT: Load = Load {
    demand: 1.0,
    probes: 0.0,
    gate: 0.0,
    block: 64,
    mappings: 0.0,
    cpu_samples: 0.0,
    cpu_timers: 0.0,
};
const MAPPING_BYTES: u64 = 40 << 20;

struct Model {
    governor: Governor,
    watching: Watching,
    takes_gate: bool,
    now: Usage,
    phase: Phase,
    decisions: Vec<Decision>,
}

impl Model {
    fn new(budget: f64, cores: f64, watching: Watching) -> Self {
        let now = Usage::at_start(Instant::now(), Duration::ZERO, cores);
        let governor = Governor::new(Budget(budget), Sampling::Every(4096), 1_000_000, now);
        Self {
            governor,
            watching,
            takes_gate: true,
            now,
            phase: Phase::Record,
            decisions: Vec::new(),
        }
    }

    fn direct(budget: f64, cores: f64) -> Self {
        Self::new(budget, cores, Watching::Directly(GateWish::Never))
    }

    /// Runs for some steps, and returns how much slower the process's work was than untraced.
    fn run(&mut self, steps: u32, load: Load) -> f64 {
        let done: f64 = (0..steps).map(|_| self.step(load)).sum();
        load.demand.min(self.now.cores) * f64::from(steps) / done - 1.0
    }

    fn step(&mut self, load: Load) -> f64 {
        let (orders, now) = (self.governor.orders(0), &mut self.now);
        let heap = match (self.watching, self.phase) {
            (Watching::ThroughGates | Watching::BothWays(_), _) => {
                load.gate * load.block.max(4096) as f64
                    / orders.heap.gate.interval.max(load.block) as f64
            }
            (Watching::Directly(_), Phase::Record) => load.probes * 2.0,
            (Watching::Directly(_), Phase::Tail) => load.probes,
            (Watching::Directly(_), Phase::Rest) => 0.0,
        };
        let each = orders.mapping_interval.max(MAPPING_BYTES);
        let mappings = load.mappings * MAPPING_BYTES as f64 / each as f64;
        let (samples, timers) = (orders.cpu_stride)
            .map_or((0.0, 0.0), |stride| (load.cpu_samples / stride as f64, load.cpu_timers));
        let factor = 1.0 + heap + mappings + samples + timers;
        let work = load.demand.min(now.cores / factor);
        (now.at, now.cpu) = (now.at + STEP, now.cpu + STEP.mul_f64(work * factor));
        now.available += STEP.mul_f64(now.cores);
        now.costs.heap += STEP.mul_f64(work * heap);
        now.costs.mappings += STEP.mul_f64(work * mappings);
        now.costs.cpu_samples += STEP.mul_f64(work * samples);
        now.costs.cpu_timers += STEP.mul_f64(work * timers);
        now.switching += STEP.mul_f64(work * load.cpu_timers);
        now.mean_block = load.block;
        now.hits += u64::from(heap > 0.0);
        (now.mapping_calls, now.mapping_bytes) = (now.mapping_calls + 1, now.mapping_bytes + each);
        if self.governor.wants_reading(now.at) {
            let decisions = self.governor.on_usage(self.now, self.watching);
            self.carry_out(decisions);
        }
        work
    }

    fn carry_out(&mut self, decisions: Vec<Decision>) {
        for decision in decisions {
            self.decisions.push(decision);
            match decision {
                Decision::Enter(phase, _) => self.phase = phase,
                Decision::Throttle(..) => {}
                Decision::MoveToGate(_) => {
                    if self.takes_gate {
                        self.watching = Watching::ThroughGates;
                    }
                    let more = self.governor.on_move(self.now, self.watching);
                    self.carry_out(more);
                }
            }
        }
    }

    fn count(&self, is_wanted: impl Fn(&Decision) -> bool) -> usize {
        self.decisions.iter().filter(|decision| is_wanted(decision)).count()
    }

    fn is_unthrottled(&self) -> bool {
        let Orders { heap, mapping_interval, cpu_stride } = self.governor.orders(0);
        (heap.gate.interval, mapping_interval, cpu_stride, self.phase)
            == (4096, 0, Some(1), Phase::Record)
    }
}

#[test]
fn over_budget_all_direct_probes_are_off_within_two_and_a_half_seconds() {
    for (probes, cores) in [(0.2, 1.0), (10.0, 1.0), (0.2, 0.2), (10.0, 0.01)] {
        let mut model = Model::direct(0.25, cores);
        model.run(41, Load { probes: 0.1, ..FLAT_OUT });
        assert_eq!(model.decisions, []);
        model.run(10, Load { probes, ..FLAT_OUT });
        assert_eq!(model.count(|it| *it == Decision::Enter(Phase::Rest, None)), 1, "{probes}");
    }
}

#[test]
fn bursts_average_inside_the_budget_of_what_the_process_can_get_and_end_with_the_load() {
    for cores in [1.0, 0.2] {
        let mut model = Model::direct(0.25, cores);
        let slowdown = model.run(800, Load { probes: 5.0, ..FLAT_OUT });
        assert!((0.15..0.25).contains(&slowdown), "{slowdown}");
        model.run(80, Load { probes: 0.01, ..FLAT_OUT });
        assert!(model.is_unthrottled());
    }
}

#[test]
fn the_overhead_of_a_process_that_runs_flat_out_is_its_slowdown() {
    for cores in [1.0, 0.2] {
        let mut model = Model::direct(f64::INFINITY, cores);
        let slowdown = model.run(20, Load { probes: 3.0, mappings: 0.5, ..FLAT_OUT });
        assert!(
            (model.governor.overhead() / slowdown - 1.0).abs() < 0.01 && model.decisions.is_empty()
        );
    }
}

#[test]
fn a_busy_process_moves_to_the_gate_at_once_a_strained_one_soon_and_a_quiet_one_never() {
    let steps_until_move = |wish, demand, probes| {
        let mut model = Model::new(0.25, 1.0, Watching::Directly(wish));
        (1..100).find(|_| {
            model.step(Load { demand, probes, ..FLAT_OUT });
            model.watching == Watching::ThroughGates
        })
    };
    assert_eq!(steps_until_move(GateWish::WhenBusy, 1.0, 10.0), Some(2));
    assert_eq!(steps_until_move(GateWish::WhenBusy, 0.3, 0.2), Some(12));
    assert_eq!(steps_until_move(GateWish::WhenBusy, 0.002, 10.0), None);
    assert_eq!(steps_until_move(GateWish::WhenBusy, 1.0, 0.05), None);
    assert_eq!(steps_until_move(GateWish::WhenActive, 0.002, 10.0), Some(2));
    assert_eq!(steps_until_move(GateWish::Never, 1.0, 10.0), None);
}

#[test]
fn a_refused_gate_gives_way_to_bursts_and_is_tried_again_ever_more_rarely() {
    let mut model = Model::new(0.25, 1.0, Watching::Directly(GateWish::WhenBusy));
    let load = Load { probes: 5.0, ..FLAT_OUT };
    model.takes_gate = false;
    assert!(model.run(400, load) < 0.25);
    assert_eq!(model.count(|it| matches!(it, Decision::MoveToGate(_))), 7);
    model.takes_gate = true;
    model.run(400, load);
    assert!(model.watching == Watching::ThroughGates && model.is_unthrottled());
}

#[test]
fn a_storm_of_mappings_does_not_thin_the_heaps_samples() {
    for watching in [Watching::ThroughGates, Watching::Directly(GateWish::WhenBusy)] {
        let mut model = Model::new(0.05, 1.0, watching);
        model.run(100, Load { mappings: 4.0, gate: 0.005, probes: 0.002, ..FLAT_OUT });
        let is_of_mappings = |it: &Decision| matches!(it, Decision::Throttle(Source::Mappings, _));
        assert!(model.decisions.iter().all(is_of_mappings) && !model.is_unthrottled());
    }
}

#[test]
fn a_gate_beside_quiet_direct_probes_is_throttled_and_recovers() {
    let mut model = Model::new(0.05, 1.0, Watching::BothWays(GateWish::Never));
    model.run(40, Load { gate: 1.0, ..FLAT_OUT });
    assert!(model.run(40, Load { gate: 1.0, ..FLAT_OUT }) < 0.05);
    model.run(400, FLAT_OUT);
    assert!(model.is_unthrottled());
}

#[test]
fn a_gate_that_samples_every_large_block_is_thinned_in_one_step() {
    let mut model = Model::new(0.25, 0.2, Watching::ThroughGates);
    let load = Load { gate: 0.4, block: 1 << 20, ..FLAT_OUT };
    while model.decisions.is_empty() {
        model.step(load);
    }
    assert!(model.run(1, load) < 0.25 / 2.0);
}

proptest! {
    #[test]
    fn every_source_is_held_to_the_budget_within_three_seconds_and_recovers(
        (budget, cores) in (0.02..0.5, 0.05..1.0),
        loads in prop::collection::vec((0.0..5.0, 0.0..5.0, 0.0..0.5, 0.0..0.5), 1..6),
    ) {
        let mut model = Model::new(budget, cores, Watching::ThroughGates);
        for (gate, mappings, cpu_samples, cpu_timers) in loads {
            let load = Load { gate, mappings, cpu_samples, cpu_timers, ..FLAT_OUT };
            model.run(12, load);
            let slowdown = model.run(40, load);
            prop_assert!(slowdown <= budget, "{slowdown}");
        }
        prop_assert!(model.count(|it| matches!(it, Decision::Throttle(_, Some(_)))) <= 4);
        model.run(40, FLAT_OUT);
        prop_assert!(model.is_unthrottled());
    }

    /// The margin allows for the last burst, whose rest may not be over.
    #[test]
    fn any_load_on_direct_probes_is_held_to_the_budget_with_one_warning_at_most(
        budget in 0.05..0.5,
        loads in prop::collection::vec((1..400_u32, 0.0..10.0), 1..12),
    ) {
        let mut model = Model::direct(budget, 1.0);
        loads.into_iter().for_each(|(steps, probes)| _ = model.run(steps, Load { probes, ..FLAT_OUT }));
        let (added, allowed) = (model.now.costs.total(), model.now.available.mul_f64(budget) + 2 * WINDOW);
        prop_assert!(added <= allowed, "{added:?} of {allowed:?}");
        prop_assert!(model.count(|it| matches!(it, Decision::Enter(_, Some(_)))) <= 1);
        model.run(1000, FLAT_OUT);
        prop_assert!(model.is_unthrottled());
    }
}
