//! Builds the table of a profile's frames, in the order in which its stacks first use them.
//!
//! Reports break ties by that order, so it must not depend on the order in which frames are read.

use super::frames::{NamedStack, Names};
use super::meter::Charge;
use super::rows::Rows;
use crate::Result;
use crate::profile::Frame;
use crate::record::StackId;
use crate::store::Snapshot;
use crate::trace::TraceId;

/// Where memory is metered, only this many stacks are held unpacked at a time.
const STACKS_PER_BATCH: usize = 512;

pub(super) struct FrameTable {
    names: Names,
    /// The row of an index of `names` is that frame's index in the profile.
    order: Rows,
    charge: Charge,
}

impl FrameTable {
    pub(super) fn new(charge: Charge) -> Self {
        Self { names: Names::default(), order: Rows::default(), charge }
    }

    /// Visits the stacks `ids`, which must ascend, each with its index in `ids`.
    pub(super) fn each_stack(
        &mut self,
        store: &Snapshot<'_>,
        trace: TraceId,
        ids: &[StackId],
        mut visit: impl FnMut(usize, NamedStack) -> Result<()>,
    ) -> Result<()> {
        let batch_size = if store.is_metered() { STACKS_PER_BATCH } else { usize::MAX };
        let mut index = 0;
        for batch in ids.chunks(batch_size) {
            let renumber = |frame| self.order.of(frame) as u32;
            for stack in self.names.read(store, trace, batch, &mut self.charge, renumber)? {
                visit(index, stack)?;
                index += 1;
            }
        }
        Ok(())
    }

    /// Returns the frames, and the charge for their memory.
    pub(super) fn finish(mut self) -> (Vec<Frame>, Charge) {
        let mut frames = self.names.take_new_frames();
        let mut places =
            Vec::from_iter((0..frames.len() as u32).map(|it| self.order.of(it) as u32));
        // Each swap puts one frame in its place for good.
        for index in 0..frames.len() {
            while places[index] as usize != index {
                let place = places[index] as usize;
                frames.swap(index, place);
                places.swap(index, place);
            }
        }
        (frames, self.charge)
    }
}
