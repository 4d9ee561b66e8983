//! Sums up the holders of the whole heap, of each of its groups, and of the stacks of its trace.

use memtrace_profile::survey::heap::{Group, Holding};

use super::settle::Settlement;
use super::tally::Tally;
use crate::survey::heap::group::samples::Placed;
use crate::survey::heap::table::blocks::{BlockId, Blocks};

/// A report has this many holders, and for a group or a stack this many.
const MAX_HOLDERS: usize = 100;
const MAX_OWN_HOLDERS: usize = 3;

/// The `groups` are the first by their labels, and each gets its reach. `names` are those of the blocks on the
/// paths, and `are_samples` says for each label whether its heap has no list.
pub(in crate::survey) fn sum_up(
    Settlement { fates, passes, doubt, .. }: &Settlement<'_>,
    blocks: &Blocks,
    (names, are_samples): (&[String], &[bool]),
    groups: &mut [Group],
    placed: Option<&Placed<'_>>,
) -> Holding {
    let paths = fates.marks.paths();
    // The last tally is that of all the groups that are too small to be listed.
    let mut tallies: Vec<Tally> = (0..=groups.len()).map(|_| Tally::default()).collect();
    for block in 0..blocks.len() as BlockId {
        let label = blocks.label(block) as usize;
        if !are_samples[label] {
            tallies[label.min(groups.len())].add(block, blocks.size(block), fates);
        }
    }
    let mut all = tallies.pop().unwrap_or_default();
    for (group, tally) in groups.iter_mut().zip(tallies) {
        group.reach = Some(tally.reach(MAX_OWN_HOLDERS, paths, names));
        all.absorb(&tally);
    }
    let reach_of = |sampled: &[BlockId]| {
        let mut tally = Tally::default();
        sampled.iter().for_each(|&block| tally.add(block, blocks.size(block), fates));
        tally.reach(MAX_OWN_HOLDERS, paths, names)
    };
    Holding {
        has_verdict: doubt.is_none() && blocks.len() > 0,
        passes: *passes,
        reach: all.reach(MAX_HOLDERS, paths, names),
        paths: all.paths(paths, names),
        stacks: placed.map(|placed| placed.stacks(reach_of)).unwrap_or_default(),
    }
}
