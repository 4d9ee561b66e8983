//! Remembers which frames stand at the locations of one trace.

use super::frames::NamedStack;
use super::rows::Rows;
use crate::Result;
use crate::record::{Location, LocationId, StackId};
use crate::store::Snapshot;
use crate::trace::TraceId;

pub(super) struct Locations {
    rows: Rows,
    /// The frames of each row, end to end. Inlining gives a location more than one.
    frames: Vec<u32>,
    /// A row's frames lie between its own bound and the next.
    bounds: Vec<u32>,
}

impl Default for Locations {
    fn default() -> Self {
        Self { rows: Rows::default(), frames: Vec::new(), bounds: vec![0] }
    }
}

impl Locations {
    /// Reads the stacks `ids`, which must not descend. After a failure, some locations are left
    /// without frames, so `self` must be dropped.
    ///
    /// `name` appends the frames of a new location to a vector. It gets the locations in the order in
    /// which they are stored, since reading them as they are met would cost a search for each. Then
    /// `renumber` gets those frames in the order in which the stacks meet them.
    pub(super) fn stacks(
        &mut self,
        store: &Snapshot<'_>,
        trace: TraceId,
        ids: &[StackId],
        name: impl FnMut(Location, &mut Vec<u32>) -> Result<()>,
        renumber: impl FnMut(u32) -> u32,
    ) -> Result<Vec<NamedStack>> {
        let mut stacks = Vec::<NamedStack>::with_capacity(ids.len());
        store.each_stack(trace, ids, |_, stack| {
            let rows = stack.locations.iter().map(|location| self.rows.of(location.0) as u32);
            stacks.push((rows.collect(), stack.cut));
            Ok(())
        })?;
        self.read_new_rows(store, trace, name, renumber)?;
        let mut frames = Vec::new();
        for (stack, _) in &mut stacks {
            self.frames_of(stack, &mut frames);
            stack.clear();
            stack.reserve_exact(frames.len());
            stack.append(&mut frames);
        }
        Ok(stacks)
    }

    fn read_new_rows(
        &mut self,
        store: &Snapshot<'_>,
        trace: TraceId,
        mut name: impl FnMut(Location, &mut Vec<u32>) -> Result<()>,
        mut renumber: impl FnMut(u32) -> u32,
    ) -> Result<()> {
        let known = self.bounds.len() - 1;
        let mut new = Vec::from_iter(self.rows.ids()[known..].iter().copied().map(LocationId));
        new.sort_unstable();
        let (mut frames, mut spans) = (Vec::new(), vec![0..0; new.len()]);
        store.each_location(trace, &new, |index, location| {
            let start = frames.len() as u32;
            name(location, &mut frames)?;
            spans[self.rows.of(new[index].0) - known] = start..frames.len() as u32;
            Ok(())
        })?;
        for span in spans {
            self.frames.extend(span.map(|place| renumber(frames[place as usize])));
            self.bounds.push(self.frames.len() as u32);
        }
        Ok(())
    }

    fn frames_of(&self, rows: &[u32], frames: &mut Vec<u32>) {
        for row in rows.iter().map(|&row| row as usize) {
            match self.frames[self.bounds[row] as usize..self.bounds[row + 1] as usize] {
                // Most locations have one frame, which is not worth a call of `memcpy`.
                [frame] => frames.push(frame),
                ref several => frames.extend(several),
            }
        }
    }

    pub(super) fn all_frames(&self) -> &[u32] {
        &self.frames
    }
}
