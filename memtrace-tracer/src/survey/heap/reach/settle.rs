//! Decides which blocks are lost.
//!
//! The process ran on during the first pass, so that pass may have missed a pointer which moved from a place that
//! was still to be read to one that had been. So further passes follow, until they refute no more islands.

use std::time::{Duration, Instant};

use super::islands::Fates;
use super::links::Links;
use super::marking::mark;
use super::marks::BLOCK_WORK;
use super::pass::Pass;
use super::paths::NameId;
use super::recount::Recount;
use crate::survey::heap::failure::Result;
use crate::survey::heap::sweep::Sweeper;
use crate::survey::heap::terrain::Terrain;

const MAX_PASSES: u32 = 12;
/// The more passes have refuted something, the more in a row must refute nothing, up to this many.
const MAX_QUIET_PASSES: u32 = 4;
/// Two passes begin at least this far apart, so that every thread gets to run in between.
const MIN_PASS: Duration = Duration::from_millis(100);

/// Why no block can be called lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::survey) enum Doubt {
    Swap,
    /// The passes kept refuting islands, or the heap grew too fast to be read again.
    Restless,
    /// A sweep ran out of fuel.
    Vast,
}

pub(in crate::survey) struct Settlement<'a> {
    pub(super) fates: Fates<'a>,
    pub(super) passes: u32,
    pub(in crate::survey) doubt: Option<Doubt>,
    /// Whether most of the lost blocks are one island, which a single unseen pointer could hold.
    pub(in crate::survey) is_one_island: bool,
}

/// Finishes the first pass, which has found the `links` and the `terrain`, and then makes the others. For each
/// label, `names` has its name on a path, and `are_samples` whether its heap has no list.
pub(in crate::survey) fn settle<'a>(
    sweeper: Sweeper<'a>,
    links: &'a Links,
    terrain: &Terrain,
    names: &'a [NameId],
    are_samples: &[bool],
) -> Result<Settlement<'a>> {
    let (Sweeper { target, pulse, blocks, .. }, mut began) = (sweeper, Instant::now());
    let (mut islands, mut loose) = mark(sweeper, links, terrain, names, are_samples)?;
    let doubt_of = |terrain: &Terrain| {
        terrain
            .has_swap()
            .then_some(Doubt::Swap)
            .or(sweeper.is_partial.get().then_some(Doubt::Vast))
    };
    let (mut doubt, mut passes, mut noisy, mut quiet) = (doubt_of(terrain), 1, 0, 0);
    while doubt.is_none() && quiet < noisy.clamp(1, MAX_QUIET_PASSES) && islands.has_candidates() {
        target.pause(MIN_PASS.saturating_sub(began.elapsed()));
        (began, passes) = (Instant::now(), passes + 1);
        pulse.set_pass(passes);
        let ((recount, terrain), before) =
            (Recount::take(sweeper, are_samples)?, islands.refutations());
        let pass =
            Pass { sweeper, links, recount: &recount, terrain: &terrain, islands: &mut islands };
        pass.run(std::mem::take(&mut loose))?;
        (noisy, quiet) =
            if islands.refutations() == before { (noisy, quiet + 1) } else { (noisy + 1, 0) };
        let is_hopeless =
            recount.is_overrun() || passes + noisy.min(MAX_QUIET_PASSES) > MAX_PASSES + quiet;
        doubt = doubt_of(&terrain).or(is_hopeless.then_some(Doubt::Restless));
    }
    pulse.set_pass(1);
    pulse.begin("Summing up", blocks.len() as u64 * BLOCK_WORK)?;
    let is_one_island = doubt.is_none() && islands.has_majority();
    Ok(Settlement { fates: islands.decide(doubt.is_none(), pulse)?, passes, doubt, is_one_island })
}
