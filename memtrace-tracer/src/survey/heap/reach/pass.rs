//! One later pass: it lists the blocks again, and reads everything again.
//!
//! It *refutes* a whole island if any pointer leads there from outside, or if any of its blocks has changed or
//! has been freed. To compare single blocks would not do: a queue that is read in mid-move loses its whole body
//! in every pass.

use std::ops::Range;
use std::time::Duration;

use super::islands::Islands;
use super::links::Links;
use super::paths::PathId;
use super::recount::Recount;
use super::roots::each_root_pointer;
use crate::survey::heap::failure::Result;
use crate::survey::heap::sweep::Sweeper;
use crate::survey::heap::table::blocks::BlockId;
use crate::survey::heap::terrain::Terrain;
use crate::survey::heap::terrain::source::Source;

/// One pointer that keeps moving, such as that to the top of a stack, is easily missed twice. So each pass
/// glances again and again at the variables, the threads, and the blocks that are changing.
const GLANCES: u32 = 24;
const GLANCE_PAUSE: Duration = Duration::from_millis(1);
/// A glance reads this much of the roots, and as much of the blocks. A range counts as a page at least.
const GLANCE_BYTES: u64 = 8 << 20;
const MIN_RANGE_BYTES: u64 = 4096;

/// A block's addresses, with its number unless it is newer than the table.
type Extent = (Option<BlockId>, Range<u64>);

pub(super) struct Pass<'p, 'a> {
    pub(super) sweeper: Sweeper<'p>,
    pub(super) links: &'p Links,
    pub(super) recount: &'p Recount,
    pub(super) terrain: &'p Terrain,
    pub(super) islands: &'p mut Islands<'a>,
}

impl Pass<'_, '_> {
    /// `loose` are loose pointers of the first pass, each with the path of the place that it lies in.
    pub(super) fn run(mut self, loose: Vec<(PathId, u64)>) -> Result<()> {
        self.recount
            .follow(loose, self.sweeper, |block, path| self.islands.refute(block, Some(path)))?;
        self.islands.spread(self.sweeper.pulse)?;
        let sieve = self.sweeper.blocks.cells_of(|block| self.islands.lacks_holder(block));
        let sweeper = Sweeper { sieve: Some(&sieve), ..self.sweeper };
        let restless = self.read_blocks(sweeper)?;
        let Self { terrain, islands, .. } = self;
        each_root_pointer(
            sweeper,
            terrain,
            |_, _| true,
            |source, it| islands.on_root_pointer(source, it),
        )?;
        for _ in 0..GLANCES {
            sweeper.target.pause(GLANCE_PAUSE);
            let mut room = GLANCE_BYTES;
            let is_wanted = |source: &Source, bytes| {
                matches!(source, Source::Variables(_) | Source::Thread(_)) && take(&mut room, bytes)
            };
            each_root_pointer(sweeper, terrain, is_wanted, |source, it| {
                islands.on_root_pointer(source, it)
            })?;
            sweeper.sweep(restless.iter().cloned(), |piece| {
                piece.targets().for_each(|target| islands.on_pointer(piece.tag, target));
                Ok(())
            })?;
        }
        islands.spread(sweeper.pulse)
    }

    /// Reads the old blocks and the new. Returns some of those that are changing, or that point to no block.
    fn read_blocks(&mut self, sweeper: Sweeper<'_>) -> Result<Vec<Extent>> {
        let (Self { links, recount, islands, .. }, blocks) = (self, sweeper.blocks);
        let freed = (0..blocks.len() as BlockId).filter(|&block| !recount.has(block));
        freed.for_each(|block| islands.refute(block, None));
        let old =
            blocks.iter().filter(|&(it, _)| recount.has(it)).map(|(it, range)| (Some(it), range));
        let new = recount.new_blocks().iter().map(|range| (None, range.clone()));
        let mut with_loose = links.loose().iter().map(|&(block, _)| block).peekable();
        let (mut restless, mut room, mut start, mut digest) = (Vec::new(), GLANCE_BYTES, 0, 0_u16);
        sweeper.pulse.begin("Reading the blocks", recount.bytes())?;
        sweeper.sweep(old.chain(new), |piece| {
            if piece.is_first {
                (start, digest) = (piece.start, 0);
            }
            digest = digest.wrapping_add(piece.digest());
            piece.targets().for_each(|target| islands.on_pointer(piece.tag, target));
            if piece.is_last {
                let has_changed = piece.tag.is_none_or(|block| links.digest(block) != digest);
                piece.tag.filter(|_| has_changed).inspect(|&block| islands.refute(block, None));
                while with_loose.next_if(|&block| Some(block) < piece.tag).is_some() {}
                let end = piece.start + 8 * piece.words.len() as u64;
                if (has_changed || with_loose.peek() == piece.tag.as_ref())
                    && take(&mut room, end - start)
                {
                    restless.push((piece.tag, start..end));
                }
            }
            Ok(())
        })?;
        Ok(restless)
    }
}

/// Takes a range of so many `bytes` out of `room`, if that has enough.
fn take(room: &mut u64, bytes: u64) -> bool {
    room.checked_sub(bytes.max(MIN_RANGE_BYTES)).map(|left| *room = left).is_some()
}
