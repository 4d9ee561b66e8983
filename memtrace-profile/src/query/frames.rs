//! From stored stacks to the frames of a profile.

use std::collections::hash_map::Entry;

use foldhash::HashMap;

use crate::Result;
use crate::profile::Frame;
use crate::record::{Cut, LocationId, StackId};
use crate::store::{Reader, Snapshot};
use crate::trace::TraceId;

/// A growing table of frames, in which each distinct frame stands once.
#[derive(Default)]
pub struct Names {
    /// Those that nobody has taken yet.
    new_frames: Vec<Frame>,
    indices: HashMap<Frame, u32>,
    locations: HashMap<(TraceId, LocationId), Vec<u32>>,
}

/// A stack as indices into a table of frames, outermost first.
pub type NamedStack = (Vec<u32>, Option<Cut>);

impl Names {
    /// The frames added since the last call. Indices count from the first frame ever added.
    pub fn take_new_frames(&mut self) -> Vec<Frame> {
        std::mem::take(&mut self.new_frames)
    }

    pub fn stacks(
        &mut self,
        store: &Reader,
        trace: TraceId,
        ids: &[StackId],
    ) -> Result<Vec<NamedStack>> {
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
        for location in stack.locations {
            let indices = match self.locations.entry((trace, location)) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(unknown) => {
                    let indices =
                        Frame::all_at(store.location(trace, location)?).into_iter().map(|frame| {
                            let next = self.indices.len() as u32;
                            *self.indices.entry(frame).or_insert_with_key(|frame| {
                                self.new_frames.push(frame.clone());
                                next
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
