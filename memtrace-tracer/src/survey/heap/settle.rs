//! Decides which islands are lost. The process ran on during the first pass, so that pass may have missed a
//! pointer which moved from a place that was still to be read to one that had been.
//!
//! Each later pass lists the blocks again and reads everything again. It *refutes* a whole island if any
//! pointer leads there from outside, or if any of its blocks has changed or has been freed. To compare single
//! blocks would not do: a queue that is read in mid-move loses its whole body in every pass.

use std::ops::Range;
use std::time::{Duration, Instant};

use fixedbitset::FixedBitSet;

use super::blocks::{BlockId, Blocks};
use super::failure::Result;
use super::holders::{Holders, each_root_pointer};
use super::links::{Links, MAX_LOOSE};
use super::marks::{BLOCK_WORK, Mark, Marks};
use super::paths::{LOST, PathId, UNKNOWN};
use super::pulse::Pulse;
use super::recount::Recount;
use super::scan::Target;
use super::sweep::{Pointer, sweep};
use super::terrain::{Source, Terrain};
use crate::survey::pages::Pages;

const MAX_PASSES: u32 = 12;
/// The more passes have refuted something, the more in a row must refute nothing, up to this many.
const MAX_QUIET_PASSES: u32 = 4;
/// Two passes begin at least this far apart, so that every thread gets to run in between.
const MIN_PASS: Duration = Duration::from_millis(100);
/// One pointer that keeps moving, such as that to the top of a stack, is easily missed twice. So each pass
/// glances again and again at the variables, the threads, and the blocks that are changing.
const GLANCES: u32 = 24;
const GLANCE_PAUSE: Duration = Duration::from_millis(1);
/// A glance reads this much of the roots, and as much of the blocks. A range counts as a page at least.
const GLANCE_BYTES: u64 = 8 << 20;
const MIN_RANGE_BYTES: u64 = 4096;

/// Why no block can be called lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Doubt {
    Swap,
    /// Each pass still refuted some island, or the heap grew too fast to be read again.
    Restless,
    /// The reads of one pass ran out of fuel.
    Vast,
}

pub(super) struct Settlement<'a> {
    /// Every block has a path here.
    pub(super) marks: Marks<'a>,
    pub(super) shared: FixedBitSet,
    pub(super) passes: u32,
    pub(super) doubt: Option<Doubt>,
    /// Whether most of the lost blocks are one island, which a single unseen pointer could hold.
    pub(super) is_one_island: bool,
}

pub(super) struct Trial<'a, 't> {
    target: &'t dyn Target,
    pulse: &'t Pulse<'t>,
    blocks: &'a Blocks,
    /// For each label, whether its blocks are samples of a heap that has no list.
    are_samples: &'t [bool],
    links: &'t Links,
    marks: Marks<'a>,
    holders: Holders,
    /// The loose pointers of the first pass, each with the path of the place that it lies in.
    loose: Vec<(PathId, u64)>,
    refuted: FixedBitSet,
    refutations: u64,
    doubt: Option<Doubt>,
}

impl<'a, 't> Trial<'a, 't> {
    pub(super) fn new(
        (target, pulse): (&'t dyn Target, &'t Pulse<'t>),
        (blocks, are_samples): (&'a Blocks, &'t [bool]),
        marks: Marks<'a>,
        links: &'t Links,
    ) -> Self {
        let (holders, loose, refutations) = Default::default();
        let (refuted, doubt) =
            (FixedBitSet::with_capacity(blocks.len()), links.is_partial().then_some(Doubt::Vast));
        Self {
            target,
            pulse,
            blocks,
            are_samples,
            links,
            marks,
            holders,
            loose,
            refuted,
            refutations,
            doubt,
        }
    }

    /// Finishes the first pass, which has read the blocks, and then makes the others.
    pub(super) fn run(mut self, terrain: &Terrain) -> Result<Settlement<'a>> {
        let mut began = Instant::now();
        self.mark(terrain)?;
        let (mut passes, mut noisy, mut quiet) = (1, 0, 0);
        while self.doubt.is_none()
            && quiet < noisy.clamp(1, MAX_QUIET_PASSES)
            && self.has_candidates()
        {
            if passes == MAX_PASSES {
                self.doubt = Some(Doubt::Restless);
                break;
            }
            passes += 1;
            self.target.pause(MIN_PASS.saturating_sub(began.elapsed()));
            began = Instant::now();
            self.pulse.set_pass(passes);
            let before = self.refutations;
            self.pass()?;
            (noisy, quiet) =
                if self.refutations == before { (noisy, quiet + 1) } else { (noisy + 1, 0) };
        }
        self.finish(passes)
    }

    fn note_doubts(&mut self, terrain: &Terrain, pages: &Pages) {
        let swap = terrain.has_swap().then_some(Doubt::Swap);
        self.doubt = self.doubt.or(swap).or(pages.fuel().is_spent().then_some(Doubt::Vast));
    }

    fn has_candidates(&self) -> bool {
        self.marks.unreached().any(|(_, island)| !self.refuted[island as usize])
    }

    fn mark(&mut self, terrain: &Terrain) -> Result<()> {
        let (pulse, blocks) = (self.pulse, self.blocks);
        pulse.begin("Following the pointers", blocks.len() as u64 * BLOCK_WORK)?;
        for rank in 0..Source::RANKS {
            let pages = self.target.pages()?;
            let is_wanted = |source: &Source, _| source.rank() == rank;
            each_root_pointer(terrain, (&pages, blocks, pulse), is_wanted, |source, pointer| {
                match pointer.target {
                    Some(block) => {
                        let holder = self.holder_of(source, pointer);
                        self.marks.reach(block, holder);
                    }
                    None if self.loose.len() < MAX_LOOSE
                        && terrain.module_at(pointer.address).is_none() =>
                    {
                        let holder = self.holder_of(source, pointer);
                        self.loose.push((holder, pointer.address));
                    }
                    None => {}
                }
            })?;
            self.note_doubts(terrain, &pages);
            self.marks.spread(pulse)?;
        }
        let held =
            self.links.loose().iter().filter_map(|&(block, address)| match self.marks.of(block) {
                Mark::Reached(path) => Some((path, address)),
                Mark::Island(_) => None,
            });
        self.loose.extend(held);
        self.marks.form_islands(pulse)
    }

    fn holder_of(&mut self, source: &Source, pointer: Pointer) -> PathId {
        self.holders.of((source, pointer), (self.target, self.blocks), &mut self.marks)
    }

    /// Refutes the island of `block`, if it is in one. With a path `from`, the block gets a holder too.
    fn refute(&mut self, block: BlockId, from: Option<PathId>) {
        if let Mark::Island(island) = self.marks.of(block) {
            self.refutations += u64::from(!self.refuted.put(island as usize));
            from.inspect(|&path| self.marks.reach(block, path));
        }
    }

    /// `source` is `None` for a block that is newer than the table.
    fn on_pointer(&mut self, source: Option<BlockId>, target: BlockId) {
        let Mark::Island(island) = self.marks.of(target) else { return };
        match source.map(|it| self.marks.of(it)) {
            Some(Mark::Reached(path)) => self.refute(target, Some(path)),
            Some(Mark::Island(own)) if own == island => {}
            Some(Mark::Island(_)) | None => self.refute(target, None),
        }
    }

    fn pass(&mut self) -> Result<()> {
        let (recount, terrain) = Recount::take(self.target, self.blocks, self.pulse)?;
        if recount.is_overrun() {
            self.doubt = Some(Doubt::Restless);
            return Ok(());
        }
        let pages = self.target.pages()?;
        self.follow_loose(&recount, &pages)?;
        let restless = self.read_blocks(&recount, &terrain, &pages)?;
        self.read_roots(&terrain, &pages, |_, _| true)?;
        self.note_doubts(&terrain, &pages);
        for _ in 0..GLANCES {
            self.target.pause(GLANCE_PAUSE);
            let (pages, mut room) = (self.target.pages()?, GLANCE_BYTES);
            self.read_roots(&terrain, &pages, |source, bytes| {
                matches!(source, Source::Variables(_) | Source::Thread(_)) && take(&mut room, bytes)
            })?;
            sweep((&pages, self.blocks, self.pulse), restless.iter().cloned(), |piece| {
                let targets = piece.pointers.iter().filter_map(|pointer| pointer.target);
                targets.for_each(|target| self.on_pointer(piece.tag, target));
                Ok(())
            })?;
        }
        self.marks.spread(self.pulse)
    }

    /// In a list that grows at its head, the holder points to a block that is newer than the table. So the
    /// loose pointers are followed through the new blocks, back to those of the table.
    fn follow_loose(&mut self, recount: &Recount, pages: &Pages) -> Result<()> {
        let mut seen = FixedBitSet::with_capacity(recount.new_blocks().len());
        let mut newly_seen = |(path, address)| {
            Some((path, recount.new_block_at(address).filter(|&index| !seen.put(index))?))
        };
        let mut pending: Vec<_> =
            std::mem::take(&mut self.loose).into_iter().filter_map(&mut newly_seen).collect();
        while let Some((path, index)) = pending.pop() {
            for (_, word) in pages.each_word(recount.new_blocks()[index].clone()) {
                match self.blocks.locate(word).filter(|hit| recount.has(hit.block)) {
                    Some(hit) => self.refute(hit.block, Some(path)),
                    None => pending.extend(newly_seen((path, word))),
                }
            }
            self.pulse.advance(BLOCK_WORK)?;
        }
        self.marks.spread(self.pulse)
    }

    /// Reads the old blocks and the new. Returns some of those that are changing, for the glances.
    fn read_blocks(
        &mut self,
        recount: &Recount,
        terrain: &Terrain,
        pages: &Pages,
    ) -> Result<Vec<(Option<BlockId>, Range<u64>)>> {
        let (blocks, are_samples) = (self.blocks, self.are_samples);
        // No survey lists the samples. Whether one was freed is known to the trace, which is asked afterwards.
        let is_there = |block| recount.has(block) || are_samples[blocks.label(block) as usize];
        (0..blocks.len() as BlockId)
            .filter(|&it| !is_there(it))
            .for_each(|it| self.refute(it, None));
        let old =
            blocks.iter().filter(|&(it, _)| is_there(it)).map(|(it, range)| (Some(it), range));
        let new = recount.new_blocks().iter().map(|range| (None, range.clone()));
        let (mut restless, mut room) = (Vec::new(), GLANCE_BYTES);
        let (mut start, mut digest, mut has_loose) = (0, 0_u16, false);
        self.pulse.begin("Reading the blocks", recount.bytes())?;
        sweep((pages, blocks, self.pulse), old.chain(new), |piece| {
            if piece.is_first {
                (start, digest, has_loose) = (piece.start, 0, false);
            }
            digest = digest.wrapping_add(piece.digest());
            for pointer in piece.pointers {
                match pointer.target {
                    Some(target) => self.on_pointer(piece.tag, target),
                    None => has_loose = has_loose || terrain.is_listed(pointer.address),
                }
            }
            if piece.is_last {
                let has_changed = piece.tag.is_none_or(|it| self.links.digest(it) != digest);
                piece.tag.filter(|_| has_changed).inspect(|&block| self.refute(block, None));
                let end = piece.start + 8 * piece.words.len() as u64;
                if (has_changed || has_loose) && take(&mut room, end - start) {
                    restless.push((piece.tag, start..end));
                }
            }
            Ok(())
        })?;
        Ok(restless)
    }

    fn read_roots(
        &mut self,
        terrain: &Terrain,
        pages: &Pages,
        is_wanted: impl FnMut(&Source, u64) -> bool,
    ) -> Result<()> {
        each_root_pointer(
            terrain,
            (pages, self.blocks, self.pulse),
            is_wanted,
            |source, pointer| {
                if let Some(block) =
                    pointer.target.filter(|&it| matches!(self.marks.of(it), Mark::Island(_)))
                {
                    let holder = self.holder_of(source, pointer);
                    self.refute(block, Some(holder));
                }
            },
        )
    }

    fn finish(mut self, passes: u32) -> Result<Settlement<'a>> {
        let (refuted, doubt) = (&self.refuted, self.doubt);
        let is_lost = |island: BlockId| doubt.is_none() && !refuted[island as usize];
        self.pulse.set_pass(1);
        self.pulse.begin("Summing up", self.blocks.len() as u64 * BLOCK_WORK)?;
        let lost = || self.marks.unreached().filter(|&(_, island)| is_lost(island));
        let is_one_island = has_majority(|| lost().map(|(_, island)| island));
        let shared = self.marks.find_shared(self.pulse)?;
        self.marks
            .assign_islands(|island| if is_lost(island) { LOST } else { UNKNOWN }, self.pulse)?;
        Ok(Settlement { marks: self.marks, shared, passes, doubt, is_one_island })
    }
}

/// Takes a range of so many `bytes` out of `room`, if that has enough.
fn take(room: &mut u64, bytes: u64) -> bool {
    room.checked_sub(bytes.max(MIN_RANGE_BYTES)).map(|left| *room = left).is_some()
}

/// Whether more than half of some `islands` are the same, and are more than one. This is Boyer and Moore's vote,
/// which needs no table.
fn has_majority<I: Iterator<Item = BlockId>>(islands: impl Fn() -> I) -> bool {
    let (winner, _) = islands().fold((0, 0_u64), |(leader, lead), island| match lead {
        0 => (island, 1),
        _ if island == leader => (leader, lead + 1),
        _ => (leader, lead - 1),
    });
    let (votes, all) =
        islands().fold((0, 0), |(votes, all), it| (votes + u64::from(it == winner), all + 1));
    votes > 1 && 2 * votes > all
}
