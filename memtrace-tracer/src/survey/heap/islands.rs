//! Keeps account of which islands have been refuted, while the later passes bring their evidence.

use fixedbitset::FixedBitSet;

use super::blocks::BlockId;
use super::failure::Result;
use super::holders::Holders;
use super::marks::{Mark, Marks};
use super::paths::{LOST, PathId, UNKNOWN};
use super::pieces::Pointer;
use super::pulse::Pulse;
use super::source::Source;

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
    /// Whether most of the lost blocks are one island, which a single unseen pointer could hold.
    pub(super) is_one_island: bool,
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

    /// Whether any island may still be lost.
    pub(super) fn has_candidates(&self) -> bool {
        self.marks.unreached().any(|(_, island)| !self.refuted[island as usize])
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
        let lost = || self.marks.unreached().map(|(_, island)| island).filter(|&it| is_lost(it));
        let is_one_island = has_majority(lost);
        let shared = self.marks.find_shared(pulse)?;
        self.marks.assign_islands(|island| if is_lost(island) { LOST } else { UNKNOWN }, pulse)?;
        Ok(Fates { marks: self.marks, shared, is_one_island })
    }
}

/// Whether more than half of some `islands` are the same, and are more than one. This is Boyer and Moore's vote,
/// which needs no table.
fn has_majority<I: Iterator<Item = BlockId>>(islands: impl Fn() -> I) -> bool {
    let (winner, _) = islands().fold((0, 0_u64), |(leader, lead), island| match lead {
        0 => (island, 1),
        _ if island == leader => (leader, lead + 1),
        _ => (leader, lead - 1),
    });
    let votes = islands().filter(|&island| island == winner).count();
    votes > 1 && 2 * votes > islands().count()
}
