//! The steps of one scan, in order.

use std::cell::Cell;
use std::io;
use std::ops::Range;
use std::time::Duration;

use memtrace_binary::Variables;
use memtrace_profile::survey::heap::Heap;

use super::allowance::Allowance;
use super::failure::Result;
use super::group::groups::Groups;
use super::group::samples::{Samples, Trace};
use super::group::shapes::Shapes;
use super::group::structures;
use super::group::types::Types;
use super::pulse::Pulse;
use super::reach::holding::sum_up;
use super::reach::links::{Links, estimate_pointers};
use super::reach::settle::{Doubt, settle};
use super::sweep::Sweeper;
use super::sweep::buffer::HEAD_WORDS;
use super::table::blocks::{BlockId, Blocks};
use super::table::roll::Roll;
use super::terrain::Terrain;
use crate::model::Mapping;
use crate::survey::images::Image;
use crate::survey::pages::Pages;

/// A report has this many groups.
const MAX_GROUPS: usize = 200;

/// The process whose heap is scanned. The fuzzer has one too.
pub(super) trait Target {
    /// Surveys the process, and calls `visit` with each block that is in use.
    fn list(&self, pulse: &Pulse<'_>, visit: &mut dyn FnMut(Range<u64>)) -> Result<Terrain>;

    /// A reader that sees anew which pages are resident.
    fn pages(&self) -> io::Result<Pages>;

    fn variables(&self, image: &Image) -> Variables;

    /// The word that the file behind `mapping` has for this address.
    fn word_in_file(&self, mapping: &Mapping, address: u64) -> Option<u64>;

    /// Lets the process run on for a while.
    fn pause(&self, time: Duration);
}

#[derive(Default)]
pub(super) struct Outcome {
    /// This lacks the names of the allocators.
    pub(super) heap: Heap,
    pub(super) doubt: Option<Doubt>,
    /// Whether most of the lost blocks are one island.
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
        let (samples, is_partial) =
            (self.trace.map(Samples::take).unwrap_or_default(), Cell::new(false));
        let (mut blocks, are_samples, terrain) = self.list(&samples)?;
        // Whether they are lost is all that can be told of the samples of a heap that has no list.
        let has_unlisted_samples = are_samples.contains(&true);
        let wants_links = self.with_holders || has_unlisted_samples;

        let pages = self.target.pages()?;
        let types = Types::new(self.target, &pages, terrain.modules());
        let mut shapes = Shapes::new(&blocks, &are_samples, terrain.modules(), types);
        let links =
            self.read(self.sweeper(&blocks, &is_partial), &terrain, &mut shapes, wants_links)?;
        let (sorted, type_names) = shapes.finish();
        let groups = Groups::form(sorted, &type_names, &mut blocks);

        let (sweeper, listed) = (self.sweeper(&blocks, &is_partial), groups.listed());
        let mut heap = Heap {
            blocks: listed.iter().map(|group| group.blocks).sum(),
            bytes: listed.iter().map(|group| group.bytes).sum(),
            groups: listed.iter().take(MAX_GROUPS).cloned().collect(),
            ..Heap::default()
        };
        heap.structures = structures::find(&mut heap.groups, terrain.modules(), sweeper)?;

        let ((names, name_ids), are_samples) = (groups.names(), groups.are_samples());
        let settlement =
            links.as_ref().map(|links| settle(sweeper, links, &terrain, &name_ids, &are_samples));
        let settlement = settlement.transpose()?;
        let placed = self.trace.map(|trace| samples.place(trace, &blocks));
        placed.iter().for_each(|placed| placed.liken(&mut heap.groups, &blocks));
        heap.holding = settlement.as_ref().map(|settlement| {
            sum_up(settlement, &blocks, (&names, &are_samples), &mut heap.groups, placed.as_ref())
        });
        Ok(Outcome {
            heap,
            doubt: settlement.as_ref().and_then(|it| it.doubt),
            is_one_island: settlement.is_some_and(|it| it.is_one_island),
            has_unlisted_samples,
        })
    }

    fn sweeper<'s>(&'s self, blocks: &'s Blocks, is_partial: &'s Cell<bool>) -> Sweeper<'s> {
        Sweeper { target: self.target, pulse: self.pulse, blocks, sieve: None, is_partial }
    }

    /// Also returns, for each label, whether its blocks are samples of a heap that has no list.
    fn list(&self, samples: &Samples) -> Result<(Blocks, Vec<bool>, Terrain)> {
        let mut roll = Roll::new(self.allowance);
        let terrain = self.target.list(self.pulse, &mut |block| roll.add(block, false))?;
        let unlisted = samples.addresses().filter(|block| terrain.is_unlisted(block.start));
        unlisted.for_each(|block| roll.add(block, true));
        let (blocks, are_samples) = roll.finish()?;
        Ok((blocks, are_samples, terrain))
    }

    /// Reads the first words of each block, and if it `wants_links`, all the others too.
    fn read(
        &self,
        sweeper: Sweeper<'_>,
        terrain: &Terrain,
        shapes: &mut Shapes<'_>,
        wants_links: bool,
    ) -> Result<Option<Links>> {
        let (blocks, most) =
            (sweeper.blocks, if wants_links { u64::MAX } else { 8 * HEAD_WORDS as u64 });
        let total = (0..blocks.len() as BlockId).map(|block| blocks.size(block).min(most)).sum();
        let fits =
            |pointers: u64| self.allowance.check(blocks.len(), blocks.index_bytes(), pointers);
        let pointers = wants_links.then(|| estimate_pointers(sweeper, total)).transpose()?;
        pointers.into_iter().try_for_each(fits)?;
        let mut links = pointers.map(|pointers| Links::new(blocks.len(), pointers));
        self.pulse.begin("Reading the blocks", total)?;
        let cut = |range: Range<u64>| range.start..range.end.min(range.start.saturating_add(most));
        sweeper.sweep(blocks.iter().map(|(block, range)| (block, cut(range))), |piece| {
            if piece.is_first {
                shapes.add(&piece);
            }
            let Some(links) = &mut links else { return Ok(()) };
            links.add(&piece, terrain);
            // The estimate may have been too low.
            fits(links.pointers())
        })?;
        Ok(links)
    }
}
