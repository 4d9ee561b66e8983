//! Sums the ledger into a profile.

use std::cmp::Reverse;

use super::frames::Names;
use super::history;
use super::plan::Plan;
use super::question::Query;
use super::rows::Rows;
use crate::profile::{Metric, Profile, Sample, Window};
use crate::record::{Account, StackId, VARIANCE_UNIT, Weight};
use crate::store::{Snapshot, StoredTrace};
use crate::text::printable;
use crate::trace::Flows;
use crate::{Error, Result};

pub(super) fn profile(store: &Snapshot<'_>, plan: Plan, query: &Query) -> Result<Profile> {
    let metric = query.metric;
    let Plan { parts, window, notices } = plan;
    if metric.account() == Account::Heap
        && parts.iter().all(|(stored, _)| stored.trace.allocators.is_empty())
    {
        // An empty profile would say that the process holds nothing.
        let reasons = parts.iter().map(|(StoredTrace { trace, .. }, _)| {
            format!("{trace}: {}", printable(&trace.notices.join("; ")))
        });
        return Err(Error::NotCovered(reasons.collect::<Vec<_>>().join("\n")));
    }
    let mut profile = Profile { metric, window, notices, ..Profile::default() };
    let (mut names, mut until_at) = (Names::default(), Flows::default());
    for (stored, window) in parts {
        let values = match query.with_history {
            true => history::of_each_stack(store, &stored, window, metric)?,
            false => values(store, &stored, window, metric)?,
        };
        for (stack, sample) in values {
            let (frames, cut) = names.stack(store, stored.trace.id, stack)?;
            profile.samples.push(Sample { trace: stored.trace.id, frames, cut, ..sample });
        }
        let mut in_window = Flows::default();
        for point in store.points(&stored, window.since..window.at)? {
            if point.start < window.until {
                in_window.add(&point.flows);
            }
            until_at.add(&point.flows);
        }
        if metric.account() == Account::Heap {
            in_window.watched_ms = in_window.watched_ms.saturating_sub(in_window.skipped_ms);
            profile.in_bursts |=
                if metric.is_outstanding() { &until_at } else { &in_window }.skipped_ms > 0;
            profile.sample_interval = profile.sample_interval.max(in_window.sample_interval);
        }
        if metric.account() == Account::Mapped {
            profile.sample_interval = profile.sample_interval.max(in_window.mapping_interval);
        }
        profile.watched_ms = profile.watched_ms.max(in_window.watched_ms);
        profile.traces.push(stored.trace);
    }
    profile.losses = until_at.losses;
    profile.frames = names.take_new_frames();
    profile.samples.sort_by_key(|sample| Reverse(sample.value));
    Ok(profile)
}

/// Each stack's value, where it is not zero, with its variance.
fn values(
    store: &Snapshot<'_>,
    stored: &StoredTrace,
    window: Window,
    metric: Metric,
) -> Result<Vec<(StackId, Sample)>> {
    let (mut rows, mut sums) = (Rows::default(), Vec::<[Weight; 2]>::new());
    let end = if metric.is_outstanding() { window.at } else { window.until };
    store.replay(stored, metric.account(), window.since..end, |change| {
        if change.born < window.until {
            let row = rows.of(change.stack, || sums.push(Default::default()));
            let [allocated, freed] = &mut sums[row];
            *allocated += change.allocated;
            if metric.is_outstanding() {
                *freed += change.freed;
            }
        }
    })?;
    let mut values: Vec<_> = (rows.stacks.into_iter().zip(sums))
        .map(|(stack, [allocated, freed])| {
            let value = metric.unit().of(allocated).saturating_sub(metric.unit().of(freed));
            let variance =
                allocated.variance.wrapping_sub(freed.variance) as f64 * VARIANCE_UNIT as f64;
            (stack, Sample { value, variance, ..Sample::default() })
        })
        .filter(|(_, sample)| sample.value != 0)
        .collect();
    values.sort_unstable_by_key(|&(stack, ..)| stack);
    Ok(values)
}
