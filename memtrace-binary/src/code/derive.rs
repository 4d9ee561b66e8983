//! Derives unwind rows for code that has none, such as musl's, by following what each instruction
//! does to the stack pointer.

use std::collections::BTreeSet;
use std::ops::Range;

use memtrace_common::arch::{Cfa, Rule};

use super::{Flow, Instruction, Target};
use crate::arch::frame::{FUNCTION_ALIGNMENT, State, is_sigreturn};
use crate::arch::instructions;

#[derive(Default)]
pub(crate) struct Derived {
    pub(crate) rows: Vec<(u64, Rule)>,
    pub(crate) functions: Vec<u64>,
}

/// `known` lists, in order, addresses at which functions begin.
pub(crate) fn rows<'a>(
    bytes_from: impl Fn(u64) -> &'a [u8],
    gaps: &[Range<u64>],
    known: &[u64],
    entry: u64,
) -> Derived {
    let sweep = |range: &Range<u64>| {
        let bytes = bytes_from(range.start);
        instructions(&bytes[..bytes.len().min((range.end - range.start) as usize)], range.start)
    };
    let mut starts: BTreeSet<u64> = gaps.iter().map(|gap| gap.start).chain([entry]).collect();
    let mut jumps = Vec::new();
    for gap in gaps {
        starts.extend(
            known[known.partition_point(|&start| start < gap.start)..]
                .iter()
                .take_while(|&&start| start < gap.end),
        );
        for instruction in sweep(gap) {
            match (instruction.flow, instruction.direct_target()) {
                (Flow::Call, target) => starts.extend(target),
                (Flow::Jump, Some(to)) => jumps.push((instruction.address, to)),
                _ => starts.extend(instruction.taken_address),
            }
        }
    }
    // A jump that passes over the start of a function, to an aligned address, is a tail call.
    jumps.retain(|&(from, to)| {
        to % FUNCTION_ALIGNMENT == 0
            && starts.range(from.min(to) + 1..from.max(to) + 1).next().is_some()
    });
    starts.extend(jumps.iter().map(|jump| jump.1));

    let mut derived = Derived::default();
    for gap in gaps {
        let edges: Vec<u64> = starts.range(gap.clone()).copied().chain([gap.end]).collect();
        for function in edges.windows(2) {
            let code: Vec<Instruction> = sweep(&(function[0]..function[1])).collect();
            let first = State::AT_ENTRY.outermost_if(function[0] == entry);
            derived.functions.push(function[0]);
            derived.add(&code, &follow(&code, first));
        }
    }
    derived
}

impl Derived {
    fn add(&mut self, code: &[Instruction], states: &[Option<State>]) {
        for (index, (instruction, state)) in code.iter().zip(states).enumerate() {
            if is_sigreturn(&code[index..]) {
                // A return address is looked up one byte early.
                let start = instruction.address.saturating_sub(1);
                self.rows.pop_if(|row| row.0 == start);
                self.rows.push((start, Rule::new(Cfa::SIGNAL, 0)));
            } else if let Some(rule) = state.map(State::rule)
                && self.rows.last().is_none_or(|row| index == 0 || row.1 != rule)
            {
                self.rows.push((instruction.address, rule));
            }
        }
    }
}

/// The state before each instruction of one function; `None` for padding.
fn follow(code: &[Instruction], first: State) -> Vec<Option<State>> {
    let mut states = vec![None; code.len()];
    // What no branch reaches is a case of a jump table if there is one, or else another function.
    let mut unreached = first;
    for seed in 0..code.len() {
        if states[seed].is_some() || seed > 0 && code[seed].is_padding {
            continue;
        }
        let mut pending = vec![(seed, unreached)];
        unreached = unreached.outermost_if(false);
        while let Some((index, state)) = pending.pop() {
            let Some(slot @ None) = states.get_mut(index) else { continue };
            *slot = Some(state);
            let instruction = &code[index];
            let after = state.after(instruction);
            match (instruction.flow, instruction.direct_target()) {
                // What follows a call may be no successor, if the call never returns. Branches are
                // surer, so they go first.
                (Flow::Call, _) => pending.insert(0, (index + 1, after)),
                (Flow::Next | Flow::Branch, _) => pending.push((index + 1, after)),
                (Flow::Jump, None)
                    if state.has_frame() && instruction.target == Some(Target::Unknown) =>
                {
                    unreached = state
                }
                (Flow::Jump | Flow::Return | Flow::Stop, _) => {}
            }
            if matches!(instruction.flow, Flow::Branch | Flow::Jump) {
                let destination = instruction.direct_target();
                let destination =
                    destination.and_then(|to| code.binary_search_by_key(&to, |it| it.address).ok());
                pending.extend(destination.map(|index| (index, after)));
            }
        }
    }
    states
}

/// The rule at each of `addresses`, for `code` that lies at 0x100.
#[cfg(test)]
pub(crate) fn rules_at<const N: usize>(code: &[u8], addresses: [u64; N]) -> [Rule; N] {
    let gap = 0x100..0x100 + code.len() as u64;
    let rows = rows(|address| &code[address as usize - 0x100..], &[gap], &[], 0).rows;
    addresses.map(|address| rows.iter().rfind(|row| row.0 <= address).unwrap().1)
}
