//! The unwind rules of a gate's own code, which a CPU sample may interrupt at any instruction.

use memtrace_common::address::{Address, Bias};
use memtrace_common::arch::Rule;

use crate::arch::stub::rules_of_routines;
use crate::layout::STUBS;
use crate::{GateImage, GatePlan, REACH};

/// The rules, each by the offset in a gate from which it holds. A stub may run with part of its function's
/// frame on the stack, and only the `plan` tells. Without one, no stub is taken to have a frame.
pub fn unwind_rules(plan: Option<&GatePlan>) -> Vec<(u64, Rule)> {
    let of_stubs = plan.and_then(|plan| {
        // The rules are the same wherever the gate lies, so any place within reach will do.
        let near = plan.functions.first()?.prologue.entry.checked_add(REACH / 4)?;
        Some(GateImage::build(plan, Bias(0), Address(near - near % (REACH / 8)))?.rules)
    });
    let mut rules = rules_of_routines();
    rules.extend(of_stubs.unwrap_or_else(|| vec![(STUBS.start, Rule::NO_FRAME)]));
    rules.dedup_by_key(|(_, rule)| *rule);
    rules
}
