//! Finds the groups that are parts of one thing, such as the state and the buffers of a zlib stream.
//!
//! It reads a few blocks of each group. If each of those has the same number of blocks of another group to
//! itself, and the counts of the two groups agree with that, they belong together.

use std::collections::{BTreeMap, BTreeSet};

use memtrace_profile::survey::heap::{Group, Structure};

use crate::survey::heap::failure::Result;
use crate::survey::heap::sweep::Sweeper;
use crate::survey::heap::table::blocks::{BlockId, Blocks};
use crate::survey::heap::terrain::modules::Modules;

/// So many blocks of each group are read, up to this many bytes of each. A group with fewer is in no structure.
const SPECIMENS: u64 = 16;
const SPECIMEN_BYTES: u64 = 8 << 10;
/// So many of them must agree. The others may be half built, or hold stale pointers.
const QUORUM: usize = 13;
/// The counts of two groups may be off by this share, since a group can take in a few strangers.
const TOLERANCE: f64 = 0.03;

/// What one block points to.
#[derive(Clone, Default)]
struct Specimen<'a> {
    targets: BTreeSet<BlockId>,
    libraries: BTreeSet<&'a str>,
}

/// Gives each of the `groups`, which are the first by their labels, its structure and its library.
pub(in crate::survey) fn find(
    groups: &mut [Group],
    modules: &Modules,
    sweeper: Sweeper<'_>,
) -> Result<Vec<Structure>> {
    let specimens = read_specimens(groups, modules, sweeper)?;
    // Each group has the index of the first group of its set.
    let mut sets: Vec<usize> = (0..groups.len()).collect();
    for (index, specimens) in specimens.iter().enumerate() {
        let libraries = specimens.iter().flat_map(|it| &it.libraries);
        groups[index].library = agreed(libraries).next().map(|name| (*name).to_owned());
        for (part, each) in agreed(parts_of(specimens, sweeper.blocks)) {
            let expected = (groups[index].blocks * each) as f64;
            if groups
                .get(part)
                .is_some_and(|it| (it.blocks as f64 / expected - 1.0).abs() <= TOLERANCE)
            {
                let (kept, merged) = (sets[index].min(sets[part]), sets[index].max(sets[part]));
                sets.iter_mut().filter(|set| **set == merged).for_each(|set| *set = kept);
            }
        }
    }
    let mut structures = Vec::new();
    for first in 0..groups.len() {
        let mut members: Vec<_> =
            groups.iter_mut().zip(&sets).filter(|&(_, &set)| set == first).collect();
        if members.len() > 1 {
            members.iter_mut().for_each(|(it, _)| it.structure = Some(structures.len() as u32));
            structures.push(Structure {
                count: members.iter().map(|(it, _)| it.blocks).min().unwrap_or(0),
                bytes: members.iter().map(|(it, _)| it.bytes).sum(),
            });
        }
    }
    Ok(structures)
}

fn read_specimens<'a>(
    groups: &[Group],
    modules: &'a Modules,
    sweeper: Sweeper<'_>,
) -> Result<Vec<Vec<Specimen<'a>>>> {
    let strides: Vec<u64> = groups.iter().map(|group| group.blocks / SPECIMENS).collect();
    // Each group has the number of its blocks that are still to be passed over, and of those still to be read.
    let mut left: Vec<(u64, u64)> =
        strides.iter().map(|&it| (it / 2, it.min(1) * SPECIMENS)).collect();
    let chosen = sweeper.blocks.iter().filter_map(|(block, range)| {
        let label = sweeper.blocks.label(block) as usize;
        let (skipped, wanted) = left.get_mut(label).filter(|(_, wanted)| *wanted > 0)?;
        if *skipped > 0 {
            *skipped -= 1;
            return None;
        }
        (*skipped, *wanted) = (strides[label] - 1, *wanted - 1);
        Some(((label, *wanted as usize), range.start..range.end.min(range.start + SPECIMEN_BYTES)))
    });
    let mut specimens = vec![vec![Specimen::default(); SPECIMENS as usize]; groups.len()];
    sweeper.sweep(chosen, |piece| {
        let specimen = &mut specimens[piece.tag.0][piece.tag.1];
        specimen.targets.extend(piece.targets());
        let constants = piece.words.iter().filter_map(|&word| modules.constant_at(word));
        let libraries = constants.filter(|module| !module.is_program);
        specimen.libraries.extend(libraries.map(|module| &*module.file_name));
        Ok(())
    })?;
    Ok(specimens)
}

/// For each specimen in turn: each group of which it has blocks to itself, and how many.
fn parts_of(specimens: &[Specimen<'_>], blocks: &Blocks) -> impl Iterator<Item = (usize, u64)> {
    specimens.iter().flat_map(move |specimen| {
        let is_own =
            |target| specimens.iter().filter(|it| it.targets.contains(target)).count() == 1;
        tally(specimen.targets.iter().filter(|&it| is_own(it)).map(|&it| blocks.label(it) as usize))
    })
}

fn tally<T: Ord>(items: impl Iterator<Item = T>) -> BTreeMap<T, u64> {
    let mut counts = BTreeMap::new();
    items.for_each(|item| *counts.entry(item).or_default() += 1);
    counts
}

/// The items that a quorum of the specimens has voted for.
fn agreed<T: Ord>(votes: impl Iterator<Item = T>) -> impl Iterator<Item = T> {
    tally(votes).into_iter().filter(|&(_, count)| count as usize >= QUORUM).map(|(item, _)| item)
}
