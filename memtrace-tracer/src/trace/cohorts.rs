//! Makes a ledger's changes of totals that come without ages, as those of Go's heap do.
//!
//! When a stack's total falls, its youngest memory is taken to have been freed. So what the ledger shows as
//! born in a window is how far the total has risen since its lowest point in that window. That much is
//! surely new, and a stack that only replaces its blocks shows nothing.

use std::collections::HashMap;

use memtrace_common::ledger::{StackHash, round_birth};
use memtrace_profile::record::{Account, Weight};
use memtrace_profile::time::Tick;

use crate::model::RawChange;
use crate::runtime::Totals;

#[derive(Default)]
pub(super) struct Cohorts(HashMap<StackHash, Holdings>);

#[derive(Default)]
struct Holdings {
    /// The totals as the ledger has them.
    booked: Totals,
    /// What is left of each period's growth, oldest first. These add up to `booked.held`.
    cohorts: Vec<(Tick, Weight)>,
}

fn combine(a: Weight, b: Weight, operation: fn(u64, u64) -> u64) -> Weight {
    Weight {
        bytes: operation(a.bytes, b.bytes),
        objects: operation(a.objects, b.objects),
        variance: operation(a.variance, b.variance),
    }
}

fn excess(a: Weight, b: Weight) -> Weight {
    combine(a, b, u64::saturating_sub)
}

impl Cohorts {
    pub(super) fn knows(&self, stack: StackHash) -> bool {
        self.0.contains_key(&stack)
    }

    /// Adds the changes that bring a stack to its `totals` in the tick `now`.
    pub(super) fn follow(
        &mut self,
        stack: StackHash,
        totals: Totals,
        now: Tick,
        changes: &mut Vec<RawChange>,
    ) {
        let Holdings { booked, cohorts } = self.0.entry(stack).or_default();
        let before = *booked;
        let mut change = |born, allocated, freed| {
            if [allocated, freed] != [Weight::default(); 2] {
                changes.push(RawChange {
                    account: Account::Heap,
                    stack,
                    origin: stack,
                    born,
                    allocated,
                    freed,
                });
            }
        };
        let (gain, mut loss) = (excess(totals.held, before.held), excess(before.held, totals.held));
        // The two totals are rounded apart, and scaled anew if the program changes its rate. So what is held
        // may have risen by more than what was allocated.
        let allocated = combine(excess(totals.allocated, before.allocated), gain, u64::max);
        booked.allocated += allocated;
        booked.held = totals.held;
        change(now, allocated, excess(allocated, gain));
        for (born, left) in cohorts.iter_mut().rev() {
            let freed = combine(*left, loss, u64::min);
            (*left, loss) = (excess(*left, freed), excess(loss, freed));
            change(*born, Weight::default(), freed);
        }
        if gain != Weight::default() {
            cohorts.push((now, gain));
            // Ages get coarser as they grow, just as the kernel's do, so a stack has few cohorts.
            cohorts.iter_mut().for_each(|(born, _)| *born = Tick(round_birth(born.0, now.0)));
            cohorts.dedup_by(|later, earlier| {
                (later.0 == earlier.0).then(|| earlier.1 += later.1).is_some()
            });
        }
        cohorts.retain(|(_, left)| *left != Weight::default());
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn what_a_window_holds_is_the_rise_since_its_lowest_point(levels in prop::collection::vec(0..1000_u64, 1..10)) {
            let (mut cohorts, mut changes) = (Cohorts::default(), Vec::new());
            for (&level, second) in levels.iter().zip(1..) {
                let allocated = Weight::exact(1000 * u64::from(second), 0);
                cohorts.follow(StackHash(7), Totals { allocated, held: Weight::exact(level, 0) }, Tick(second), &mut changes);
            }
            let mut held: BTreeMap<Tick, i64> = BTreeMap::new();
            changes.iter().for_each(|it| *held.entry(it.born).or_default() += it.allocated.bytes as i64 - it.freed.bytes as i64);
            prop_assert_eq!(changes.iter().map(|it| it.allocated.bytes).sum::<u64>(), 1000 * levels.len() as u64);
            let all = [&[0], &levels[..]].concat();
            for start in 0..levels.len() {
                let rise = all[levels.len()] - all[start..].iter().min().unwrap();
                prop_assert_eq!(held.range(Tick(start as u32 + 1)..).map(|(_, it)| it).sum::<i64>(), rise as i64);
            }
        }
    }
}
