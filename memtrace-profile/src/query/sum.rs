//! Sums the ledger into a profile.

use super::meter::Charge;
use super::peak::Spike;
use super::plan::Plan;
use super::question::Query;
use super::table::FrameTable;
use super::{estimate, history, values};
use crate::profile::{Profile, Sample, Window};
use crate::record::Account;
use crate::store::{Snapshot, StoredTrace};
use crate::text::printable;
use crate::trace::Flows;
use crate::{Error, Result};

/// Hands each sample to `keep`, which may take its frames and its history. Returns the rest of the
/// profile, and the charge for that.
pub(super) fn profile(
    store: &Snapshot<'_>,
    plan: Plan,
    query: &Query,
    mut keep: impl FnMut(&mut Sample) -> Result<()>,
) -> Result<(Profile, Charge)> {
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
    let (mut table, mut until_at) = (FrameTable::new(store.charge(0)?), Flows::default());
    for (stored, window) in parts {
        each_sample(store, &stored, window, query, &mut table, &mut keep)?;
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
    let charge;
    (profile.frames, charge) = table.finish();
    // With only some of the blocks asked for, nobody knows how much of the spike was theirs.
    let is_whole = query.since.is_none() && query.until.is_none() && !query.with_history;
    if let Some(Spike { trace, size, .. }) =
        spike.filter(|spike| spike.metric == metric && is_whole)
    {
        let frames = vec![profile.frames.len() as u32];
        profile.frames.push(Spike::frame());
        keep(&mut Sample { trace, frames, value: size, ..Sample::default() })?;
    }
    profile.losses = until_at.losses;
    Ok((profile, charge))
}

/// Visits the samples of one trace, in the order of their stacks' IDs.
fn each_sample(
    store: &Snapshot<'_>,
    stored: &StoredTrace,
    window: Window,
    query: &Query,
    table: &mut FrameTable,
    visit: &mut impl FnMut(&mut Sample) -> Result<()>,
) -> Result<()> {
    let trace = stored.trace.id;
    let mut sample = Sample { trace, ..Sample::default() };
    if query.with_history {
        return history::each_pass(store, stored, window, query.metric, |histories| {
            table.each_stack(store, trace, histories.stacks(), |index, stack| {
                (sample.frames, sample.cut) = stack;
                histories.fill(index, &mut sample);
                visit(&mut sample)
            })
        });
    }
    let (stacks, estimates) = values::of_stacks(store, stored, window, query.metric)?;
    let _charge = store.charge(size_of_val(&stacks[..]) + size_of_val(&estimates[..]))?;
    estimate::check_samples(store, trace, &stacks)?;
    table.each_stack(store, trace, &stacks, |index, stack| {
        (sample.frames, sample.cut) = stack;
        (sample.value, sample.variance) = estimates[index];
        visit(&mut sample)
    })
}
