//! From stored stacks to the frames of a profile.

use std::collections::hash_map::Entry;
use std::hash::{BuildHasher, RandomState};

use foldhash::{HashMap, HashSet};

use crate::profile::Frame;
use crate::record::{Cut, LocationId, StackId};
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
    /// The frames at each location that has been read. Inlining gives a location more than one.
    locations: HashMap<TraceId, HashMap<LocationId, Vec<u32>>>,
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
                self.locations.values().flat_map(HashMap::values).flatten().copied().collect();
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
        let store = store.snapshot()?;
        ids.iter().map(|&id| self.stack(&store, trace, id)).collect()
    }

    pub(super) fn stack(
        &mut self,
        store: &Snapshot<'_>,
        trace: TraceId,
        id: StackId,
    ) -> Result<NamedStack> {
        let stack = store.stack(trace, id)?;
        let mut frames = Vec::with_capacity(stack.locations.len());
        let locations = self.locations.entry(trace).or_default();
        for location in stack.locations {
            let indices = match locations.entry(location) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(unknown) => {
                    let indices =
                        Frame::all_at(store.location(trace, location)?).into_iter().map(|frame| {
                            let digest = self.digests.hash_one(&frame);
                            *self.indices.entry(digest).or_insert_with(|| {
                                self.new_frames.push(frame);
                                self.next_index += 1;
                                self.next_index - 1
                            })
                        });
                    unknown.insert(indices.collect())
                }
            };
            frames.extend_from_slice(indices);
        }
        Ok((frames, stack.cut))
    }
}
