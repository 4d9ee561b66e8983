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
use crate::survey::pages::Pages;

/// One pointer that keeps moving, such as that to the top of a stack, is easily missed twice. So each pass
/// glances again and again at the variables, the threads, and the blocks that are changing.
///
/// So is the freeing of a scratch block, which is allocated and filled in the same way over and over. glibc writes
/// to a block that it takes back, so a glance also reads the blocks that may be lost. jemalloc does not, so it reads
/// the threads' caches too.
const GLANCES: u32 = 24;
const GLANCE_PAUSE: Duration = Duration::from_millis(1);
/// A glance reads this much of each of those four. A range counts as a page at least.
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
        let watched = self.read_blocks(sweeper)?;
        each_root_pointer(
            sweeper,
            self.terrain,
            |_, _| true,
            |source, it| self.islands.on_root_pointer(source, it),
        )?;
        let pages = sweeper.target.pages()?;
        for _ in 0..GLANCES {
            sweeper.target.pause(GLANCE_PAUSE);
            self.glance_at_roots(sweeper)?;
            self.glance_at_blocks(sweeper, &watched)?;
            self.glance_at_caches(&pages);
        }
        self.islands.spread(sweeper.pulse)
    }

    fn glance_at_roots(&mut self, sweeper: Sweeper<'_>) -> Result<()> {
        let mut room = GLANCE_BYTES;
        let is_wanted = |source: &Source, bytes| {
            matches!(source, Source::Variables(_) | Source::Thread(_)) && take(&mut room, bytes)
        };
        each_root_pointer(sweeper, self.terrain, is_wanted, |source, it| {
            self.islands.on_root_pointer(source, it)
        })
    }

    fn glance_at_blocks(&mut self, sweeper: Sweeper<'_>, watched: &[Extent]) -> Result<()> {
        let Self { links, islands, .. } = self;
        sweeper.sweep(watched.iter().cloned(), |piece| {
            piece.targets().for_each(|target| islands.on_pointer(piece.tag, target));
            let whole = piece.tag.filter(|_| piece.is_first && piece.is_last);
            if let Some(changed) = whole.filter(|&block| links.digest(block) != piece.digest()) {
                islands.refute(changed, None);
            }
            Ok(())
        })
    }

    fn glance_at_caches(&mut self, pages: &Pages) {
        let mut room = GLANCE_BYTES;
        let caches = self.terrain.caches().iter().filter(|cache| take(&mut room, cache.bytes()));
        for address in caches.flat_map(|cache| cache.blocks(pages)) {
            if let Some(freed) = self.sweeper.blocks.locate(address) {
                self.islands.refute(freed.block, None);
            }
        }
    }

    /// Reads the old blocks and the new. Returns some of those that are changing or that point to no block, and
    /// some of those that may be lost.
    fn read_blocks(&mut self, sweeper: Sweeper<'_>) -> Result<Vec<Extent>> {
        let (Self { links, recount, islands, .. }, blocks) = (self, sweeper.blocks);
        let freed = (0..blocks.len() as BlockId).filter(|&block| !recount.has(block));
        freed.for_each(|block| islands.refute(block, None));
        let old =
            blocks.iter().filter(|&(it, _)| recount.has(it)).map(|(it, range)| (Some(it), range));
        let new = recount.new_blocks().iter().map(|range| (None, range.clone()));
        let mut with_loose = links.loose().iter().map(|&(block, _)| block).peekable();
        let (mut watched, mut start, mut digest) = (Vec::new(), 0, 0_u16);
        let [mut restless_room, mut lost_room] = [GLANCE_BYTES; 2];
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
                let is_restless = has_changed || with_loose.peek() == piece.tag.as_ref();
                let may_be_lost =
                    piece.is_first && piece.tag.is_some_and(|it| islands.may_be_lost(it));
                if is_restless && take(&mut restless_room, end - start)
                    || may_be_lost && take(&mut lost_room, end - start)
                {
                    watched.push((piece.tag, start..end));
                }
            }
            Ok(())
        })?;
        Ok(watched)
    }
}

/// Takes a range of so many `bytes` out of `room`, if that has enough.
fn take(room: &mut u64, bytes: u64) -> bool {
    room.checked_sub(bytes.max(MIN_RANGE_BYTES)).map(|left| *room = left).is_some()
}
