//! The steps of one scan, in order.

use std::io;
use std::ops::Range;
use std::time::Duration;

use memtrace_binary::Variables;
use memtrace_profile::survey::heap::{Group, Heap, Holding};

use super::allowance::Allowance;
use super::blocks::{BlockId, Blocks};
use super::failure::{Result, ScanFailure};
use super::groups::Groups;
use super::links::Links;
use super::marks::Marks;
use super::pulse::Pulse;
use super::roll::Roll;
use super::samples::{Placed, Samples, Trace};
use super::settle::{Doubt, Settlement, Trial};
use super::shapes::Shapes;
use super::structures;
use super::sweep::{HEAD_WORDS, sweep};
use super::tally::Tally;
use super::terrain::Terrain;
use super::types::Types;
use crate::survey::images::Image;
use crate::survey::pages::Pages;

/// A report has this many groups and holders, and for a group or a stack this many holders.
const MAX_GROUPS: usize = 200;
const MAX_HOLDERS: usize = 100;
const MAX_OWN_HOLDERS: usize = 3;
/// The number of a heap's pointers is estimated from this many stretches of this size.
const PROBES: u64 = 1024;
const PROBE_BYTES: u64 = 512;

/// The process whose heap is scanned. The fuzzer has one too.
pub(super) trait Target {
    /// Surveys the process, and calls `visit` with each block that is in use.
    fn list(&self, pulse: &Pulse<'_>, visit: &mut dyn FnMut(Range<u64>)) -> Result<Terrain>;

    /// A reader that sees anew which pages are resident.
    fn pages(&self) -> io::Result<Pages>;

    fn variables(&self, image: &Image) -> Variables;

    /// The word that the file of `image` has for this address.
    fn word_in_file(&self, image: &Image, address: u64) -> Option<u64>;

    /// Lets the process run on for a while.
    fn pause(&self, time: Duration);
}

#[derive(Default)]
pub(super) struct Outcome {
    /// This lacks the names of the allocators.
    pub(super) heap: Heap,
    pub(super) doubt: Option<Doubt>,
    pub(super) is_one_island: bool,
    /// Whether the trace has recorded blocks of a heap that has no list.
    pub(super) has_unlisted_samples: bool,
}

pub(super) struct Scan<'a> {
    pub(super) target: &'a dyn Target,
    pub(super) trace: Option<&'a dyn Trace>,
    pub(super) pulse: &'a Pulse<'a>,
    pub(super) allowance: Allowance,
    pub(super) with_holders: bool,
}

impl Scan<'_> {
    pub(super) fn run(&self) -> Result<Outcome> {
        let samples = self.trace.map(Samples::take).unwrap_or_default();
        let (mut blocks, are_samples, terrain) = self.list(&samples)?;
        // Whether they are lost is all that can be told of the samples of a heap that has no list.
        let has_unlisted_samples = are_samples.contains(&true);
        let mut links = (self.with_holders || has_unlisted_samples).then(Links::default);

        let pages = self.target.pages()?;
        let mut shapes =
            Shapes::new(&blocks, &are_samples, &terrain, Types::new(self.target, &pages, &terrain));
        self.read((&blocks, &terrain), &mut shapes, links.as_mut())?;
        let (sorted, type_names) = shapes.finish();
        let groups = Groups::form(sorted, &type_names, &mut blocks);
        let mut heap = Heap {
            blocks: groups.listed().iter().map(|group| group.blocks).sum(),
            bytes: groups.listed().iter().map(|group| group.bytes).sum(),
            groups: groups.listed().iter().take(MAX_GROUPS).cloned().collect(),
            ..Heap::default()
        };
        heap.structures = structures::find(
            &mut heap.groups,
            &terrain,
            (&self.target.pages()?, &blocks, self.pulse),
        )?;

        let ((names, name_ids), are_samples) = (groups.names(), groups.are_samples());
        let settle = |links| {
            let marks = Marks::new(&blocks, Links::graph(links), &name_ids);
            Trial::new((self.target, self.pulse), (&blocks, &are_samples), marks, links)
                .run(&terrain)
        };
        let settlement = links.as_ref().map(settle).transpose()?;
        let placed = self.trace.map(|trace| (trace, samples.place(trace, &blocks)));
        placed.iter().for_each(|(trace, placed)| placed.liken(&mut heap.groups, &blocks, *trace));
        let mut outcome = Outcome { has_unlisted_samples, ..Outcome::default() };
        if let Some(settlement) = settlement {
            let holding =
                holding(&settlement, (&blocks, &are_samples), &names, &mut heap.groups, placed);
            outcome.doubt = settlement.doubt;
            outcome.is_one_island = settlement.is_one_island;
            heap.holding = Some(holding);
        }
        Ok(Outcome { heap, ..outcome })
    }

    fn list(&self, samples: &Samples) -> Result<(Blocks, Vec<bool>, Terrain)> {
        let mut roll = Roll::new(self.allowance);
        let terrain = self.target.list(self.pulse, &mut |block| roll.add(block, false))?;
        let unlisted =
            samples.iter().map(|it| it.addresses()).filter(|it| terrain.is_unlisted(it.start));
        unlisted.for_each(|block| roll.add(block, true));
        let (blocks, are_samples) = roll.finish()?;
        Ok((blocks, are_samples, terrain))
    }

    /// Reads the first words of each block, and with `links` all the others too.
    fn read(
        &self,
        (blocks, terrain): (&Blocks, &Terrain),
        shapes: &mut Shapes<'_>,
        mut links: Option<&mut Links>,
    ) -> Result<()> {
        let most = if links.is_some() { u64::MAX } else { 8 * HEAD_WORDS as u64 };
        let total = (0..blocks.len() as BlockId).map(|block| blocks.size(block).min(most)).sum();
        let fits = |pointers: u64| match pointers < u32::MAX.into() {
            true => self.allowance.check(blocks.len(), blocks.index_bytes(), pointers),
            false => Err(ScanFailure::Countless),
        };
        if links.is_some() {
            fits(self.estimate_pointers(blocks, total)?)?;
        }
        self.pulse.begin("Reading the blocks", total)?;
        let pages = self.target.pages()?;
        let ranges = blocks
            .iter()
            .map(|(block, it)| (block, it.start..it.end.min(it.start.saturating_add(most))));
        sweep((&pages, blocks, self.pulse), ranges, |piece| {
            if piece.is_first {
                shapes.add(&piece);
            }
            let Some(links) = &mut links else { return Ok(()) };
            links.add(&piece, terrain);
            fits(links.graph().len())
        })?;
        links.into_iter().for_each(|links| links.note_fuel(pages.fuel()));
        Ok(())
    }

    /// Reads stretches at even steps through the `total` bytes of the blocks.
    fn estimate_pointers(&self, blocks: &Blocks, total: u64) -> Result<u64> {
        let (step, mut skip) = ((total / PROBES).max(PROBE_BYTES) / 8 * 8, 0);
        let probes = blocks.iter().flat_map(|(_, block)| {
            let first = block.start + skip;
            skip = first
                .checked_sub(block.end)
                .unwrap_or_else(|| (step - (block.end - first) % step) % step);
            // A probe begins where its block does if that is small, since pointers are more common there.
            (first..block.end).step_by(step as usize).map(move |at| {
                let start = at - (at - block.start) % PROBE_BYTES;
                ((), start..block.end.min(start + PROBE_BYTES))
            })
        });
        let (mut count, mut density) = (0.0, 0.0);
        sweep((&self.target.pages()?, blocks, self.pulse), probes, |piece| {
            let targets = piece.pointers.iter().filter(|pointer| pointer.target.is_some());
            (count, density) =
                (count + 1.0, density + targets.count() as f64 / piece.words.len() as f64);
            Ok(())
        })?;
        Ok((density / f64::max(count, 1.0) * (total / 8) as f64) as u64)
    }
}

/// Sums up the holders of the whole heap, of each of the `groups`, and of the stacks of a trace.
fn holding(
    settlement: &Settlement<'_>,
    (blocks, are_samples): (&Blocks, &[bool]),
    names: &[String],
    groups: &mut [Group],
    placed: Option<(&dyn Trace, Placed)>,
) -> Holding {
    let paths = settlement.marks.paths();
    // The last tally is that of all the groups that are too small to be listed.
    let mut tallies: Vec<Tally> = (0..=groups.len()).map(|_| Tally::default()).collect();
    for block in 0..blocks.len() as BlockId {
        let label = blocks.label(block) as usize;
        if !are_samples[label] {
            tallies[label.min(groups.len())].add(block, blocks.size(block), settlement);
        }
    }
    let mut all = tallies.pop().unwrap_or_default();
    for (group, tally) in groups.iter_mut().zip(tallies) {
        group.reach = Some(tally.reach(MAX_OWN_HOLDERS, paths, names));
        all.absorb(&tally);
    }
    let reach_of = |sampled: &[BlockId]| {
        let mut tally = Tally::default();
        sampled.iter().for_each(|&block| tally.add(block, blocks.size(block), settlement));
        tally.reach(MAX_OWN_HOLDERS, paths, names)
    };
    Holding {
        has_verdict: settlement.doubt.is_none(),
        passes: settlement.passes,
        reach: all.reach(MAX_HOLDERS, paths, names),
        paths: all.paths(paths, names),
        stacks: placed.map(|(trace, placed)| placed.stacks(trace, reach_of)).unwrap_or_default(),
    }
}
