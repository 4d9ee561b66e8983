//! Sums the ledger into a profile.

use super::estimate;
use super::frames::Names;
use super::history;
use super::packed::{PackedProfile, PackedSamples};
use super::peak::Spike;
use super::plan::Plan;
use super::question::Query;
use super::rows::Rows;
use crate::profile::{Metric, Profile, Sample, Window};
use crate::record::{Account, StackId, VARIANCE_UNIT, Weight};
use crate::store::{Snapshot, StoredTrace};
use crate::text::printable;
use crate::trace::Flows;
use crate::{Error, Result};

pub(super) fn profile(store: &Snapshot<'_>, plan: Plan, query: &Query) -> Result<PackedProfile> {
    let metric = query.metric;
    let Plan { parts, window, notices, spike } = plan;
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
    let mut samples = PackedSamples::new(store.charge(0)?);
    for (stored, window) in parts {
        let trace = stored.trace.id;
        let mut add = |stack, sample| {
            let (frames, cut) = names.stack(store, trace, stack)?;
            let new_frames = names.take_new_frames();
            samples.charge_for(&new_frames)?;
            profile.frames.extend(new_frames);
            samples.push(&Sample { trace, frames, cut, ..sample })
        };
        match query.with_history {
            true => history::each_stack(store, &stored, window, metric, &mut add)?,
            false => each_value(store, &stored, window, metric, &mut add)?,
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
    // With only some of the blocks asked for, nobody knows how much of the spike was theirs.
    let is_whole = query.since.is_none() && query.until.is_none() && !query.with_history;
    if let Some(Spike { trace, size, .. }) =
        spike.filter(|spike| spike.metric == metric && is_whole)
    {
        let frames = vec![profile.frames.len() as u32];
        profile.frames.push(Spike::frame());
        samples.push(&Sample { trace, frames, value: size, ..Sample::default() })?;
    }
    profile.losses = until_at.losses;
    Ok(samples.finish(profile))
}

/// Visits each stack whose value is not zero, in the order of their IDs, with that value and its variance.
fn each_value(
    store: &Snapshot<'_>,
    stored: &StoredTrace,
    window: Window,
    metric: Metric,
    mut visit: impl FnMut(StackId, Sample) -> Result<()>,
) -> Result<()> {
    let (mut charge, mut charged) = (store.charge(0)?, Ok(()));
    let (mut rows, mut sums) = (Rows::default(), Vec::<[Weight; 2]>::new());
    let end = if metric.is_outstanding() { window.at } else { window.until };
    store.replay(stored, metric.account(), window.since..end, |change| {
        if change.born < window.until && charged.is_ok() {
            let row = rows.of(change.stack, || {
                charged = charge.add(Rows::BYTES_EACH + size_of::<[Weight; 2]>());
                sums.push(Default::default());
            });
            let [allocated, freed] = &mut sums[row];
            *allocated += change.allocated;
            if metric.is_outstanding() {
                *freed += change.freed;
            }
        }
    })?;
    charged?;
    let mut values: Vec<_> = (rows.stacks.into_iter().zip(sums))
        .map(|(stack, [allocated, freed])| {
            let value = metric.unit().of(allocated).saturating_sub(metric.unit().of(freed));
            let variance =
                allocated.variance.wrapping_sub(freed.variance) as f64 * VARIANCE_UNIT as f64;
            (stack, value, variance)
        })
        .filter(|&(_, value, _)| value != 0)
        .collect();
    drop(charge);
    let _charge = store.charge(size_of_val(&values[..]))?;
    values.sort_unstable_by_key(|&(stack, ..)| stack);
    estimate::check_samples(store, stored.trace.id, values.iter().map(|&(stack, ..)| stack))?;
    values.into_iter().try_for_each(|(stack, value, variance)| {
        visit(stack, Sample { value, variance, ..Sample::default() })
    })
}
