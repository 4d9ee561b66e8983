//! Sums up blocks by their paths, and turns those sums into a report's holders.

use std::cmp::Reverse;

use foldhash::HashMap;
use memtrace_profile::survey::heap::Path;
use memtrace_profile::survey::reach::{Holder, Reach};

use super::islands::Fates;
use super::marks::Mark;
use super::paths::{LOST, PathId, Paths, UNKNOWN};
use crate::survey::heap::table::blocks::BlockId;

/// A report has this many paths. The others count for their holders, or for no holder in particular.
const MAX_PATHS: usize = 300;

#[derive(Clone, Copy, Default)]
struct Sums {
    blocks: u64,
    bytes: u64,
    sole_bytes: u64,
}

#[derive(Default)]
pub(super) struct Tally(HashMap<PathId, Sums>);

impl Tally {
    #[inline]
    pub(super) fn add(&mut self, block: BlockId, bytes: u64, fates: &Fates<'_>) {
        let path = match fates.marks.of(block) {
            Mark::Reached(path) => path,
            Mark::Island(_) => UNKNOWN,
        };
        let sole_bytes = if fates.shared[block as usize] { 0 } else { bytes };
        self.add_sums(path, Sums { blocks: 1, bytes, sole_bytes });
    }

    #[inline]
    fn add_sums(&mut self, path: PathId, more: Sums) {
        let sums = self.0.entry(path).or_default();
        sums.blocks += more.blocks;
        sums.bytes += more.bytes;
        sums.sole_bytes += more.sole_bytes;
    }

    pub(super) fn absorb(&mut self, other: &Self) {
        other.0.iter().for_each(|(&path, &sums)| self.add_sums(path, sums));
    }

    fn largest_first(&self) -> Vec<(PathId, Sums)> {
        let mut all: Vec<_> = self.0.iter().map(|(&path, &sums)| (path, sums)).collect();
        all.sort_unstable_by_key(|&(path, sums)| (Reverse(sums.bytes), path));
        all
    }

    /// Lists up to `most` holders. `names` are those of the blocks on the paths.
    pub(super) fn reach(&self, most: usize, paths: &Paths, names: &[String]) -> Reach {
        let (mut by_holder, mut largest_paths) = (Self::default(), HashMap::default());
        for (path, sums) in self.largest_first() {
            by_holder.add_sums(paths.root(path), sums);
            largest_paths.entry(paths.root(path)).or_insert(path);
        }
        let [lost, unknown] = [LOST, UNKNOWN].map(|it| by_holder.0.remove(&it).unwrap_or_default());
        let holders = by_holder.largest_first();
        let holder = |&(root, Sums { blocks, bytes, sole_bytes }): &(PathId, Sums)| Holder {
            name: paths.holder_name(root).to_owned(),
            blocks,
            bytes,
            sole_bytes,
            path: paths.spell(largest_paths[&root], names),
        };
        Reach {
            lost_blocks: lost.blocks,
            lost_bytes: lost.bytes,
            held_blocks: holders.iter().map(|(_, sums)| sums.blocks).sum(),
            held_bytes: holders.iter().map(|(_, sums)| sums.bytes).sum(),
            unknown_blocks: unknown.blocks,
            unknown_bytes: unknown.bytes,
            holders: holders.iter().take(most).map(holder).collect(),
        }
    }

    pub(super) fn paths(&self, paths: &Paths, names: &[String]) -> Vec<Path> {
        let (mut largest, mut rest) = (self.largest_first(), Self::default());
        for (path, sums) in largest.split_off(largest.len().min(MAX_PATHS)) {
            rest.add_sums(paths.root(path), sums);
        }
        let mut rest = rest.largest_first();
        let others = rest.split_off(rest.len().min(MAX_PATHS)).iter().map(|(_, it)| it.bytes).sum();
        let spell = |(path, sums): (PathId, Sums)| Path {
            names: [vec![paths.holder_name(path).to_owned()], paths.spell(path, names)].concat(),
            bytes: sums.bytes,
        };
        let others =
            (others > 0).then(|| Path { names: vec![Path::OTHERS.to_owned()], bytes: others });
        largest.into_iter().chain(rest).map(spell).chain(others).collect()
    }
}
