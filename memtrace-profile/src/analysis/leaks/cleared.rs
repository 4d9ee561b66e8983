//! The large holders of memory that are no suspects. They stand out in every picture, so a reader wants to know that
//! they were judged too.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::{Leaks, origin};
use crate::profile::{Frame, Metric};

const MAX_LISTED: usize = 3;
/// A holder is large from this many bytes, and from 1% of the traced heap.
const MIN_BYTES: u64 = 1 << 20;
/// Only so many of the largest stacks are looked at.
const MAX_EXAMINED: usize = 1000;

/// Each such function with what it holds, largest first. There is none where some stacks could not be judged, or where a
/// finding may be their doing.
pub fn cleared(leaks: &Leaks) -> Vec<(String, u64)> {
    let profile = &leaks.profile;
    let is_settled = leaks.has_verdict && !leaks.has_gaps && leaks.findings.is_empty();
    if !is_settled || profile.metric != Metric::InuseSpace {
        return Vec::new();
    }
    let is_suspected = |frame: &&Frame| {
        let name = frame.name();
        leaks
            .suspects
            .iter()
            .any(|it| it.function == name || it.origin.as_ref().is_some_and(|it| it.name() == name))
    };
    let mut holders: BTreeMap<String, u64> = BTreeMap::new();
    for sample in profile.samples.iter().take(MAX_EXAMINED) {
        let frames = Vec::from_iter(profile.frames_of(sample));
        if let Some(origin) = origin::of(&frames).filter(|_| !frames.iter().any(is_suspected)) {
            let held = holders.entry(origin.name().into_owned()).or_default();
            *held = held.saturating_add(sample.value);
        }
    }
    let least = MIN_BYTES.max(profile.total() / 100);
    let mut large: Vec<_> = holders.into_iter().filter(|&(_, held)| held >= least).collect();
    large.sort_by_key(|&(_, held)| Reverse(held));
    large.truncate(MAX_LISTED);
    large
}
