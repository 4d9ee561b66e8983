//! Finds the padding that a gate's long jumps can go in.

use std::collections::BTreeSet;
use std::ops::Range;

use super::instructions;
use crate::code::{Flow, Instruction};

/// The places of five bytes that nothing runs, in one function or in the gap after one.
pub(crate) fn places_for_jumps(code: &[u8], address: u64) -> Vec<u64> {
    let runs = dead_runs(&Vec::from_iter(instructions(code, address)));
    runs.into_iter().flat_map(|run| (run.start..run.end.saturating_sub(4)).step_by(5)).collect()
}

/// The runs of padding that nothing falls or jumps into.
fn dead_runs(code: &[Instruction]) -> Vec<Range<u64>> {
    let targets: BTreeSet<u64> = code.iter().filter_map(Instruction::direct_target).collect();
    let (mut runs, mut is_dead) = (Vec::new(), code.iter().all(|it| it.is_padding));
    for run in code.chunk_by(|a, b| a.is_padding == b.is_padding) {
        let (first, last) = (&run[0], &run[run.len() - 1]);
        let range = first.address..last.end;
        // Only alignment ends on a boundary. A lone `nop` may be a case of a jump table.
        if is_dead
            && first.is_padding
            && range.end % 8 == 0
            && targets.range(range.clone()).next().is_none()
        {
            runs.push(range);
        }
        is_dead = matches!(last.flow, Flow::Return | Flow::Jump);
    }
    runs
}
