//! From stored stacks to the frames of a profile.

use std::collections::hash_map::Entry;
use std::convert::identity;
use std::hash::{BuildHasher, RandomState};

use foldhash::{HashMap, HashSet};

use super::locations::Locations;
use super::meter::Charge;
use super::packed::frame_bytes;
use crate::profile::Frame;
use crate::record::{Cut, StackId};
use crate::store::{Reader, Snapshot};
use crate::trace::TraceId;
use crate::{Error, Result};

/// A table this small keeps the frames of ended traces, since the next run of a program needs the same.
const SPARE_FRAMES: usize = 16_384;
/// No stacks are read once this index is passed, which leaves room for the frames of the last call.
const LAST_INDEX: u32 = u32::MAX / 2;

/// A table of frames, in which each distinct frame stands once.
#[derive(Default)]
pub struct Names {
    /// The frames that [`Self::take_new_frames`] has not handed over yet.
    new_frames: Vec<Frame>,
    /// The key is a frame's digest. Whole frames would cost each watching client megabytes of names.
    indices: HashMap<u64, u32>,
    /// This hash has a secret key, so a target cannot choose names whose digests collide.
    digests: RandomState,
    next_index: u32,
    locations: HashMap<TraceId, Locations>,
    kept_by_last_sweep: usize,
}

/// A stack as indices into a table of frames, outermost first.
pub type NamedStack = (Vec<u32>, Option<Cut>);

impl Names {
    /// The frames added since the last call. Indices count from the first frame ever added.
    pub fn take_new_frames(&mut self) -> Vec<Frame> {
        std::mem::take(&mut self.new_frames)
    }

    /// How many frames the table remembers.
    pub fn frame_count(&self) -> usize {
        self.indices.len()
    }

    /// Forgets a trace's locations, and sooner or later the frames that no other trace uses.
    ///
    /// No index is ever given out twice. A forgotten frame that is needed again is added as a new one.
    pub fn forget(&mut self, trace: TraceId) {
        self.locations.remove(&trace);
        // Waiting for the table to double keeps the cost of sweeping in proportion to its growth.
        if self.indices.len() > SPARE_FRAMES.max(2 * self.kept_by_last_sweep) {
            let in_use: HashSet<u32> =
                self.locations.values().flat_map(Locations::all_frames).copied().collect();
            self.indices.retain(|_, index| in_use.contains(index));
            self.kept_by_last_sweep = self.indices.len();
        }
    }

    /// Reads the stacks `ids` of a trace, and adds those of their frames that the table lacks.
    pub fn stacks(
        &mut self,
        store: &Reader,
        trace: TraceId,
        ids: &[StackId],
    ) -> Result<Vec<NamedStack>> {
        if self.next_index > LAST_INDEX {
            return Err(Error::Unavailable(
                "this watch has run so long that it has used up its frame IDs. Start it again"
                    .to_owned(),
            ));
        }
        let mut places = Vec::from_iter(0..ids.len());
        places.sort_unstable_by_key(|&place| ids[place]);
        let ascending = Vec::from_iter(places.iter().map(|&place| ids[place]));
        let store = store.snapshot()?;
        let stacks = self.read(&store, trace, &ascending, &mut Charge::default(), identity)?;
        let mut stacks = Vec::from_iter(places.into_iter().zip(stacks));
        stacks.sort_unstable_by_key(|&(place, _)| place);
        Ok(stacks.into_iter().map(|(_, stack)| stack).collect())
    }

    /// Like [`Self::stacks`], for `ids` that do not descend, and with a charge for the new frames.
    /// [`Locations::stacks`] explains `renumber`.
    pub(super) fn read(
        &mut self,
        store: &Snapshot<'_>,
        trace: TraceId,
        ids: &[StackId],
        charge: &mut Charge,
        renumber: impl FnMut(u32) -> u32,
    ) -> Result<Vec<NamedStack>> {
        // A failure drops the trace's locations, some of which would have been left without frames.
        let mut locations = self.locations.remove(&trace).unwrap_or_default();
        let name = |location, indices: &mut Vec<u32>| {
            let known = self.new_frames.len();
            indices.extend(Frame::all_at(location).into_iter().map(|frame| self.index(frame)));
            charge.add(self.new_frames[known..].iter().map(frame_bytes).sum())
        };
        let stacks = locations.stacks(store, trace, ids, name, renumber)?;
        self.locations.insert(trace, locations);
        Ok(stacks)
    }

    /// The index of a frame. One that the table lacks is added.
    fn index(&mut self, frame: Frame) -> u32 {
        match self.indices.entry(self.digests.hash_one(&frame)) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(unknown) => {
                unknown.insert(self.next_index);
                self.new_frames.push(frame);
                self.next_index += 1;
                self.next_index - 1
            }
        }
    }
}
