//! Finds the moment at which some traces held the most.
//!
//! Stacks are kept only for the end of each period. The highest level inside a period is kept too, so a
//! shorter spike has the right size, and gets the stacks of the nearer end.

use std::collections::HashMap;

use super::meter::Charge;
use crate::Result;
use crate::profile::{Frame, Metric};
use crate::store::{Snapshot, StoredTrace};
use crate::time::{self, Tick, start_of};
use crate::trace::{Point, TraceId};

#[derive(Clone, Copy, Default)]
pub(super) struct Peak {
    /// The stacks are those at the start of this tick.
    pub(super) at: Tick,
    pub(super) spike: Option<Spike>,
}

/// The part of a peak that came and went inside one period.
#[derive(Clone, Copy)]
pub(super) struct Spike {
    pub(super) metric: Metric,
    pub(super) trace: TraceId,
    pub(super) size: u64,
    /// What was held in all at the peak.
    total: u64,
    period: (Tick, Tick),
}

/// The end of one period of a trace.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Step {
    end: Tick,
    trace: TraceId,
    start: Tick,
    /// The level at the end and the highest one. This is `None` just after the trace has ended.
    levels: Option<(u64, u64)>,
}

impl Peak {
    /// The latest peak, on a tie. Spikes of several traces in one period are not taken to coincide.
    pub(super) fn find(
        store: &Snapshot<'_>,
        traces: &[&StoredTrace],
        metric: Metric,
    ) -> Result<Self> {
        let (mut held, mut total, mut best) = (HashMap::new(), 0_u128, (0, Self::default()));
        let (steps, _charge) = steps(store, traces, metric)?;
        for moment in steps.chunk_by(|a, b| a.end == b.end) {
            let (total_before, mut candidates) = (total, Vec::new());
            for step in moment {
                let level = step.levels.map_or(0, |(level, _)| level);
                let before = held.insert(step.trace, level);
                total = total + u128::from(level) - u128::from(before.unwrap_or(0));
                candidates.extend(
                    step.levels.map(|(_, high)| (step, high.saturating_sub(level), before)),
                );
            }
            let Some(&(step, excess, before)) = candidates.iter().max_by_key(|it| it.1) else {
                continue;
            };
            let peak = total + u128::from(excess);
            let is_start_nearer =
                excess > 0 && before.is_some() && (total..=peak).contains(&total_before);
            let (at, shown) =
                if is_start_nearer { (step.start, total_before) } else { (step.end, total) };
            let spike = (peak > shown && metric.is_outstanding()).then_some(Spike {
                metric,
                trace: step.trace,
                size: (peak - shown) as u64,
                total: peak as u64,
                period: (step.start, step.end),
            });
            if peak > best.0 || peak == best.0 && (peak == shown || best.1.spike.is_some()) {
                best = (peak, Self { at, spike });
            }
        }
        Ok(best.1)
    }
}

impl Spike {
    /// Stands for the stacks that held the spike.
    pub(super) fn frame() -> Frame {
        Frame { function: Some("[held only at the peak]".to_owned()), ..Frame::default() }
    }

    pub(super) fn notice(&self) -> String {
        let (unit, (start, end)) = (self.metric.unit(), self.period);
        format!(
            "the peak was {}, for a moment in {}. The stacks are from a nearby moment, and held {} less",
            unit.format(self.total),
            time::describe_range(start_of(start), start_of(end)),
            unit.format(self.size)
        )
    }
}

fn steps(
    store: &Snapshot<'_>,
    traces: &[&StoredTrace],
    metric: Metric,
) -> Result<(Vec<Step>, Charge)> {
    let (mut steps, mut charge) = (Vec::new(), store.charge(0)?);
    for stored in traces {
        let trace = stored.trace.id;
        for Point { start, end, levels, flows } in store.points(stored, Tick::MIN..Tick::MAX)? {
            charge.add(size_of::<Step>())?;
            let levels = match metric {
                Metric::InuseObjects | Metric::AllocObjects => {
                    (levels.heap_objects, flows.peak_heap_objects)
                }
                Metric::MappedSpace => (levels.mapped_bytes, flows.peak_mapped_bytes),
                Metric::InuseSpace | Metric::AllocSpace | Metric::Cpu => {
                    (levels.heap_bytes, flows.peak_heap_bytes)
                }
            };
            steps.push(Step { end, trace, start, levels: Some(levels) });
        }
        if !stored.trace.is_live() {
            steps.push(Step {
                end: stored.totals.end + 1,
                trace,
                start: stored.totals.end,
                levels: None,
            });
        }
    }
    steps.sort_unstable();
    Ok((steps, charge))
}
