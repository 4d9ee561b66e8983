//! Keeps account of which islands have been refuted, while the later passes bring their evidence.

use fixedbitset::FixedBitSet;

use super::holders::Holders;
use super::marks::{Mark, Marks};
use super::paths::{LOST, PathId, UNKNOWN};
use crate::survey::heap::failure::Result;
use crate::survey::heap::pulse::Pulse;
use crate::survey::heap::sweep::pieces::Pointer;
use crate::survey::heap::table::blocks::BlockId;
use crate::survey::heap::terrain::source::Source;

pub(super) struct Islands<'a> {
    marks: Marks<'a>,
    holders: Holders<'a>,
    /// This has the first block of each island that is refuted.
    refuted: FixedBitSet,
    refutations: u64,
}

/// The outcome of all the passes.
pub(super) struct Fates<'a> {
    /// Every block has a path here.
    pub(super) marks: Marks<'a>,
    /// The blocks that more than one holder reaches.
    pub(super) shared: FixedBitSet,
}

impl<'a> Islands<'a> {
    pub(super) fn form(
        mut marks: Marks<'a>,
        holders: Holders<'a>,
        pulse: &Pulse<'_>,
    ) -> Result<Self> {
        marks.form_islands(pulse)?;
        Ok(Self {
            refuted: FixedBitSet::with_capacity(marks.len()),
            marks,
            holders,
            refutations: 0,
        })
    }

    pub(super) fn refutations(&self) -> u64 {
        self.refutations
    }

    /// The island of each block that may still be lost.
    fn candidates(&self) -> impl Iterator<Item = BlockId> {
        let islands = self.marks.unreached().map(|(_, island)| island);
        islands.filter(|&island| !self.refuted[island as usize])
    }

    pub(super) fn has_candidates(&self) -> bool {
        self.candidates().next().is_some()
    }

    /// Whether one island has several blocks, and more than half of those that may be lost. This is Boyer and
    /// Moore's vote, which needs no table.
    pub(super) fn has_majority(&self) -> bool {
        let (winner, _) = self.candidates().fold((0, 0_u64), |(leader, lead), island| match lead {
            0 => (island, 1),
            _ if island == leader => (leader, lead + 1),
            _ => (leader, lead - 1),
        });
        let votes = self.candidates().filter(|&island| island == winner).count();
        votes > 1 && 2 * votes > self.candidates().count()
    }

    pub(super) fn may_be_lost(&self, block: BlockId) -> bool {
        matches!(self.marks.of(block), Mark::Island(island) if !self.refuted[island as usize])
    }

    pub(super) fn lacks_holder(&self, block: BlockId) -> bool {
        matches!(self.marks.of(block), Mark::Island(_))
    }

    /// Refutes the island of `block`, if it is in one. With a path `from`, the block gets a holder too.
    pub(super) fn refute(&mut self, block: BlockId, from: Option<PathId>) {
        if let Mark::Island(island) = self.marks.of(block) {
            self.refutations += u64::from(!self.refuted.put(island as usize));
            from.inspect(|&path| self.marks.reach(block, path));
        }
    }

    /// `source` is `None` for a block that is newer than the table.
    pub(super) fn on_pointer(&mut self, source: Option<BlockId>, target: BlockId) {
        let Mark::Island(island) = self.marks.of(target) else { return };
        match source.map(|it| self.marks.of(it)) {
            Some(Mark::Reached(path)) => self.refute(target, Some(path)),
            Some(Mark::Island(own)) if own == island => {}
            Some(Mark::Island(_)) | None => self.refute(target, None),
        }
    }

    pub(super) fn on_root_pointer(&mut self, source: &Source, pointer: Pointer) {
        if let Some(block) = pointer.target.filter(|&it| self.lacks_holder(it)) {
            let holder = self.holders.of(source, pointer, &mut self.marks);
            self.refute(block, Some(holder));
        }
    }

    /// Passes the holders that blocks have got on to the blocks that those point to.
    pub(super) fn spread(&mut self, pulse: &Pulse<'_>) -> Result<()> {
        self.marks.spread(pulse)
    }

    /// Calls the islands that have not been refuted lost, if there `is_verdict`. All others become unknown.
    pub(super) fn decide(mut self, is_verdict: bool, pulse: &Pulse<'_>) -> Result<Fates<'a>> {
        let is_lost = |island: BlockId| is_verdict && !self.refuted[island as usize];
        let shared = self.marks.find_shared(pulse)?;
        self.marks.assign_islands(|island| if is_lost(island) { LOST } else { UNKNOWN }, pulse)?;
        Ok(Fates { marks: self.marks, shared })
    }
}
