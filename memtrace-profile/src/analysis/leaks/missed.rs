//! Whether frees that the tracer missed could account for a suspect.
//!
//! A block whose free was lost stays in the history for ever, just as a leaked one does. Only the
//! number of losses is known, and the period in which they happened. A suspect is beyond doubt if
//! they are too few to matter, or if it has gone on leaking for long enough after the last of them.

use std::collections::{HashMap, HashSet};

use super::MIN_HISTORY_MS;
use super::group::Finding;
use super::verdict::{MAX_FREED_SHARE, judge};
use crate::profile::{Frame, Metric, Profile, Slice};
use crate::time::{self, Tick, start_of};
use crate::trace::{Loss, Losses, Point, TraceId};

/// The losses of one trace, in one window, that can leave freed memory in a report.
pub(super) struct Missed {
    /// How many blocks were freed unseen. `None` if nobody knows: one `munmap` can undo any number
    /// of mappings, and a gap in the probes can hide any number of calls.
    frees: Option<u64>,
    what: &'static str,
    /// The end of the last period with such a loss.
    until: Tick,
    seconds_before: u32,
    seconds_after: u32,
}

impl Missed {
    /// `None` if nothing of the kind was lost in these `points`, which are those of the window.
    pub(super) fn among(points: &[Point], metric: Metric) -> Option<Self> {
        let kinds: &[Loss] = match metric == Metric::MappedSpace {
            true => &[Loss::MappingCalls],
            false => &[Loss::Frees, Loss::ProcessEvents],
        };
        let has_loss = |point: &&Point| kinds.iter().any(|&kind| point.flows.losses.get(kind) > 0);
        let until = points.iter().rfind(has_loss)?.end;
        let mut losses = Losses::default();
        points.iter().for_each(|point| losses.merge(&point.flows.losses));
        let (frees, what) = if metric == Metric::MappedSpace {
            (None, "unmaps that were lost")
        } else if losses.get(Loss::ProcessEvents) > 0 {
            (None, "frees that may have been missed")
        } else {
            (Some(losses.get(Loss::Frees)), "frees that were lost")
        };
        Some(Self {
            frees,
            what,
            until,
            seconds_before: until.since(points.first()?.start),
            seconds_after: points.last()?.end.since(until),
        })
    }

    /// `bytes_per_free` is what one lost free would have taken from the finding, if that is known.
    pub(super) fn could_account_for(
        &self,
        finding: &Finding<'_>,
        bytes_per_free: Option<f64>,
    ) -> bool {
        let are_few = self.frees.zip(bytes_per_free).is_some_and(|(frees, bytes)| {
            frees as f64 * bytes <= MAX_FREED_SHARE * finding.growth.bytes as f64
        });
        !are_few && !self.is_outlasted_by(&finding.history)
    }

    /// Whether the history after the last loss is a leak by itself. It must be twice as long as the
    /// time before, since the lost frees may have been those of a batch that lives for that long.
    fn is_outlasted_by(&self, history: &[Slice]) -> bool {
        let mut seconds = 0;
        let is_after = |slice: &&Slice| {
            seconds += slice.seconds;
            seconds <= self.seconds_after
        };
        let after = history.iter().rev().take_while(is_after).count();
        u64::from(self.seconds_after) * 1000 >= MIN_HISTORY_MS
            && self.seconds_after / 2 >= self.seconds_before
            && judge(&history[history.len() - after..]).is_some()
    }

    /// Says why the growth under these `functions` gets no verdict, and how to get one.
    pub(super) fn explain(&self, functions: &str) -> String {
        format!(
            "{} could account for the growth under {functions}. To judge only what came after the \
             last loss, add --since '{}'",
            self.what,
            time::describe(start_of(self.until))
        )
    }
}

/// How many blocks each stack holds.
pub(super) struct BlockCounts<'a>(HashMap<(TraceId, Vec<&'a Frame>), u64>);

impl<'a> BlockCounts<'a> {
    /// `objects` is a profile of [`Metric::InuseObjects`].
    pub(super) fn new(objects: &'a Profile) -> Self {
        let mut counts: HashMap<_, u64> = HashMap::new();
        for sample in &objects.samples {
            let count =
                counts.entry((sample.trace, objects.frames_of(sample).collect())).or_default();
            *count = count.saturating_add(sample.value);
        }
        Self(counts)
    }

    /// What one free takes from a finding of `profile`, on average. A sampled block stands for about
    /// one sampling interval, or for itself if it is larger.
    pub(super) fn bytes_per_free(
        &self,
        finding: &Finding<'_>,
        profile: &'a Profile,
    ) -> Option<f64> {
        let samples = || finding.samples.iter();
        let frame = |&index: &u32| profile.frames.get(index as usize);
        let stacks: HashSet<(TraceId, Vec<&Frame>)> = samples()
            .map(|sample| (sample.trace, sample.frames.iter().filter_map(frame).collect()))
            .collect();
        let blocks: f64 =
            stacks.iter().filter_map(|stack| self.0.get(stack)).map(|&count| count as f64).sum();
        let bytes: f64 = samples().map(|sample| sample.value as f64).sum();
        (blocks > 0.0).then(|| bytes / blocks + profile.sample_interval as f64)
    }
}
