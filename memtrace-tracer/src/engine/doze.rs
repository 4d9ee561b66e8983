//! Decides when a trace's turns may wait. This is pure: counts go in, and decisions come out.
//!
//! A visit to a trace and a write to the store cost about the same whether they bring one tick or several,
//! since most of their time goes to cold caches and whole pages. So in a crowd, a trace whose process does
//! next to nothing *dozes*: its turns wait in its inbox until the next *roll call*. No tick is lost by that.

/// Traces doze only if there are at least so many.
pub(super) const CROWD: usize = 10;
/// Each turn that ends a multiple of this many seconds is a roll call, and so is each that someone waits for.
pub(super) const ROLL_CALL_SECONDS: u32 = 8;
/// A process that hits more probes than this between two turns is awake.
const MAX_HITS: u64 = 200;

/// What a process has done since its trace began.
#[derive(Clone, Copy, Default)]
pub(super) struct Activity {
    pub(super) hits: u64,
    /// Without one of these, a process has hardly run.
    pub(super) cpu_samples: u64,
}

/// What a turn is to one trace.
#[derive(Clone, Copy)]
pub(super) enum Occasion {
    /// The trace must handle the turn at once, and stay awake.
    Alarm,
    /// The trace must handle the turn at once, and may doze afterwards.
    RollCall,
    Routine,
}

#[derive(Default)]
pub(super) struct Doze {
    at_last_turn: Activity,
    is_dozing: bool,
}

impl Doze {
    /// Takes in a turn, and returns whether it may wait.
    pub(super) fn on_turn(&mut self, now: Activity, occasion: Occasion) -> bool {
        let before = std::mem::replace(&mut self.at_last_turn, now);
        let is_quiet = now.cpu_samples == before.cpu_samples && now.hits - before.hits <= MAX_HITS;
        self.is_dozing = match occasion {
            Occasion::Alarm => false,
            Occasion::RollCall => is_quiet,
            Occasion::Routine => is_quiet && self.is_dozing,
        };
        self.is_dozing && matches!(occasion, Occasion::Routine)
    }

    /// Whether the trace still dozes between two turns, where only its CPU samples are cheap to count.
    pub(super) fn goes_on(&self, cpu_samples: u64) -> bool {
        self.is_dozing && cpu_samples == self.at_last_turn.cpu_samples
    }
}

#[cfg(test)]
mod tests {
    use super::Occasion::{Alarm, RollCall, Routine};
    use super::*;

    #[test]
    fn turns_wait_from_a_quiet_roll_call_until_the_process_stirs() {
        let (mut doze, mut total) = (Doze::default(), Activity::default());
        for (step, (hits, cpu_samples, occasion, may_wait)) in [
            (10, 0, Routine, false),
            (10, 0, RollCall, false),
            (10, 0, Routine, true),
            (10, 0, RollCall, false),
            (MAX_HITS, 0, Routine, true),
            (MAX_HITS + 1, 0, Routine, false),
            (0, 0, Routine, false),
            (0, 0, RollCall, false),
            (0, 1, Routine, false),
            (0, 1, RollCall, false),
            (0, 0, Routine, false),
            (0, 0, RollCall, false),
            (0, 0, Alarm, false),
            (0, 0, Routine, false),
        ]
        .into_iter()
        .enumerate()
        {
            total =
                Activity { hits: total.hits + hits, cpu_samples: total.cpu_samples + cpu_samples };
            assert_eq!(doze.on_turn(total, occasion), may_wait, "turn {step}");
        }
    }

    #[test]
    fn a_cpu_sample_wakes_a_trace_between_turns() {
        let mut doze = Doze::default();
        assert!(!doze.goes_on(0));
        doze.on_turn(Activity::default(), RollCall);
        assert_eq!([0, 1].map(|cpu_samples| doze.goes_on(cpu_samples)), [true, false]);
    }
}
