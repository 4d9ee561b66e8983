//! Holds one trace to its budget. docs/architecture.md has a diagram of these states.

use std::time::{Duration, Instant};

use super::bursts::{Bursts, Phase};
use super::sampling::{BlockCapacity, SampleCount, SamplingControl, SamplingOrders};
use super::usage::{Usage, WINDOW, Window};
use crate::model::{Budget, GateUse, Overrun, Policy, Sampling};

/// How often the governor wants a reading.
pub(crate) const STEP: Duration = Duration::from_millis(250);

/// How a trace's allocators are watched at the moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Watching {
    /// At least one allocator has direct probes, or there is none at all.
    Directly,
    ThroughGates,
}

/// An `Overrun` comes with a decision only the first time, since the user is told only once.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Decision {
    /// End this trace, and begin another through the gate.
    MoveToGate,
    /// Give the gates new orders, which now have a longer interval.
    SampleLess(Option<Overrun>),
    /// Put on and take off the direct probes as this phase needs.
    Enter(Phase, Option<Overrun>),
}

enum Mode {
    Continuous(Window),
    Bursts(Bursts),
}

pub(crate) struct Governor {
    budget: Budget,
    may_move_to_gate: bool,
    mode: Mode,
    sampling: SamplingControl,
    /// The overhead over the last second, or over the last burst with its rest.
    overhead: f64,
    last_reading: Instant,
    has_sampled_less: bool,
    has_used_bursts: bool,
}

impl Governor {
    pub(crate) fn new(policy: &Policy, sampling: Sampling, max_blocks: u64, first: Usage) -> Self {
        Self {
            budget: policy.budget,
            may_move_to_gate: policy.gate == GateUse::WhenBusy,
            mode: Mode::Continuous(Window::new(first)),
            sampling: SamplingControl::new(sampling, max_blocks),
            overhead: 0.0,
            last_reading: first.at,
            has_sampled_less: false,
            has_used_bursts: false,
        }
    }

    pub(crate) fn set_policy(&mut self, policy: &Policy) {
        (self.budget, self.may_move_to_gate) = (policy.budget, policy.gate == GateUse::WhenBusy);
    }

    pub(crate) fn overhead(&self) -> f64 {
        self.overhead
    }

    /// Whether a reading is due. A trace that costs next to nothing can do with every other step.
    pub(crate) fn wants_reading(&self, now: Instant) -> bool {
        let is_calm = matches!(self.mode, Mode::Continuous(_))
            && self.overhead < self.budget.0.min(1.0) / 20.0;
        // Steps do not come exactly on time, so each limit lies between two of them.
        now.saturating_duration_since(self.last_reading) > STEP * if is_calm { 7 } else { 3 } / 4
    }

    pub(crate) fn on_usage(&mut self, now: Usage, watching: Watching) -> Option<Decision> {
        self.last_reading = now.at;
        match &mut self.mode {
            Mode::Continuous(window) => {
                let earlier = window.advance(now);
                self.overhead = now.overhead(&earlier, WINDOW);
                (self.overhead > self.budget.0).then(|| self.on_overrun(earlier, now, watching))
            }
            Mode::Bursts(_) if self.may_move_to_gate => Some(Decision::MoveToGate),
            Mode::Bursts(bursts) => {
                let before = bursts.phase();
                let calm_since = bursts.step(now, self.budget);
                let phase = bursts.phase();
                self.overhead = bursts.overhead();
                if let Some(start) = calm_since {
                    self.mode = Mode::Continuous(Window::new(start));
                }
                (phase != before).then_some(Decision::Enter(phase, None))
            }
        }
    }

    fn on_overrun(&mut self, earlier: Usage, now: Usage, watching: Watching) -> Decision {
        let (overhead, budget) = (self.overhead, self.budget);
        let overrun = Overrun { overhead, hits_per_second: now.hits_per_second(&earlier), budget };
        let first_time =
            |was_told: &mut bool| (!std::mem::replace(was_told, true)).then_some(overrun);
        match watching {
            Watching::ThroughGates => {
                self.sampling.back_off(now.blocks);
                self.mode = Mode::Continuous(Window::new(now));
                Decision::SampleLess(first_time(&mut self.has_sampled_less))
            }
            Watching::Directly if self.may_move_to_gate => Decision::MoveToGate,
            Watching::Directly => {
                self.mode = Mode::Bursts(Bursts::new(earlier, now, overhead));
                Decision::Enter(Phase::Tail, first_time(&mut self.has_used_bursts))
            }
        }
    }

    /// Tunes the sampling by how it went. This is for whole seconds only: the moment between two
    /// queries says little, and asking must not change what is measured.
    pub(crate) fn on_second(&mut self, count: SampleCount, capacity: BlockCapacity) {
        self.sampling.retune(count, capacity);
    }

    /// The orders for a trace that holds this many blocks.
    pub(crate) fn orders(&self, blocks: u64) -> SamplingOrders {
        self.sampling.orders(blocks)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// A process that uses one core, and a governor whose decisions are carried out at once.
    struct Model {
        governor: Governor,
        watching: Watching,
        now: Usage,
        phase: Phase,
        decisions: Vec<Decision>,
    }

    impl Model {
        fn new(budget: f64, gate: GateUse, watching: Watching) -> Self {
            let (cpu, added) = (Duration::ZERO, Duration::ZERO);
            let now = Usage { at: Instant::now(), cpu, added, hits: 0, blocks: 0 };
            let policy = Policy { budget: Budget(budget), gate, is_selected: false, pod: None };
            let governor = Governor::new(&policy, Sampling::Auto, 1_000_000, now);
            Self { governor, watching, now, phase: Phase::Record, decisions: Vec::new() }
        }

        fn direct(budget: f64) -> Self {
            Self::new(budget, GateUse::Never, Watching::Directly)
        }

        /// Runs for some steps, in which each kind of probe costs this share of a core while it is on.
        fn run(&mut self, steps: u32, cost: f64) -> Vec<Phase> {
            let step = |_| {
                let kinds = match self.phase {
                    Phase::Record => 2.0,
                    Phase::Tail => 1.0,
                    Phase::Rest => 0.0,
                };
                (self.now.at, self.now.cpu) = (self.now.at + STEP, self.now.cpu + STEP);
                self.now.added += STEP.mul_f64(cost * kinds);
                if self.governor.wants_reading(self.now.at) {
                    let decision = self.governor.on_usage(self.now, self.watching);
                    if let Some(Decision::Enter(phase, _)) = decision {
                        self.phase = phase;
                    }
                    self.decisions.extend(decision);
                }
                self.phase
            };
            (0..steps).map(step).collect()
        }

        fn warnings(&self) -> usize {
            let warns = |decision: &&Decision| {
                matches!(decision, Decision::SampleLess(Some(_)) | Decision::Enter(_, Some(_)))
            };
            self.decisions.iter().filter(warns).count()
        }
    }

    #[test]
    fn over_budget_all_probes_are_off_within_two_seconds() {
        for cost in [0.13, 0.45] {
            let mut model = Model::direct(0.25);
            assert!(model.run(41, 0.1).iter().all(|&phase| phase == Phase::Record));
            assert!(model.run(8, cost).contains(&Phase::Rest), "{cost}");
        }
    }

    #[test]
    fn bursts_average_inside_the_budget_and_end_with_the_load() {
        let mut model = Model::direct(0.25);
        let (before, phases) = (model.now, model.run(400, 0.45));
        assert!((0.15..0.25).contains(&model.now.overhead(&before, WINDOW)));
        let count = |wanted| phases.iter().filter(|&&phase| phase == wanted).count();
        assert!(count(Phase::Record) > 10 && count(Phase::Tail) > 4 * count(Phase::Record));
        model.run(40, 0.01);
        assert!(matches!(model.governor.mode, Mode::Continuous(_)) && model.phase == Phase::Record);
    }

    #[test]
    fn the_remedy_for_an_overrun_depends_on_how_the_process_is_watched() {
        let first = |gate, watching| {
            let mut model = Model::new(0.05, gate, watching);
            model.run(8, 0.2);
            model.decisions[0]
        };
        use {Decision::*, Watching::*};
        assert!(matches!(first(GateUse::Never, Directly), Enter(Phase::Tail, Some(_))));
        assert!(matches!(first(GateUse::WhenBusy, Directly), MoveToGate));
        assert!(matches!(first(GateUse::Always, ThroughGates), SampleLess(Some(_))));
        // This process was to have a gate, and was refused one.
        assert!(matches!(first(GateUse::Always, Directly), Enter(Phase::Tail, Some(_))));
    }

    #[test]
    fn a_gate_over_budget_samples_less_each_time_and_the_user_is_told_once() {
        let mut model = Model::new(0.05, GateUse::Always, Watching::ThroughGates);
        model.run(4, 0.2);
        let expected = 1024 * 4_u64.pow(model.decisions.len() as u32);
        assert!(model.decisions.len() > 1 && model.governor.orders(0).gate.interval == expected);
        assert_eq!((model.warnings(), model.phase), (1, Phase::Record));
    }

    proptest! {
        /// The margin allows for the last burst, whose rest may not be over.
        #[test]
        fn any_load_is_held_to_the_budget_with_one_warning_at_most(
            budget in 0.05..0.5,
            loads in prop::collection::vec((1..400_u32, 0.0..0.45), 1..12),
        ) {
            let mut model = Model::direct(budget);
            let before = model.now;
            loads.into_iter().for_each(|(steps, cost)| _ = model.run(steps, cost));
            let allowed = (model.now.at - before.at).mul_f64(budget) + Duration::from_secs(2);
            prop_assert!(model.now.added <= allowed, "{:?} of {allowed:?}", model.now.added);
            prop_assert!(model.warnings() <= 1);
            model.run(1000, 0.0);
            prop_assert!(matches!(model.governor.mode, Mode::Continuous(_)));
            prop_assert_eq!(model.phase, Phase::Record);
        }
    }
}
