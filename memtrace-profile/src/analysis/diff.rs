//! What has grown from one profile to another. They are matched by name, so they may be of two builds.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use super::top::{self, By};
use super::tree::Tree;
use crate::profile::{Profile, Sample};
use crate::query::{At, Selection};
use crate::time::{Time, start_of};
use crate::trace::Trace;
use crate::{Error, Result, Source};

pub struct Diff {
    pub base: Profile,
    pub later: Profile,
}

#[derive(Debug, Default, PartialEq, Eq, Serialize)]
pub struct Row {
    pub name: String,
    /// The flat value, or the cumulative one if that is what was asked for.
    pub before: u64,
    pub after: u64,
    pub flat_change: i64,
    pub cumulative_change: i64,
}

impl Diff {
    /// From `--since` to `--until`, each as it stood with all that had been allocated before.
    pub fn between_moments(selection: &Selection, source: &dyn Source) -> Result<Self> {
        let mut whole = selection.clone();
        let (since, until) = (whole.query.since.take(), whole.query.until.take());
        let mut later = whole.shown_profile(source)?;
        // Relative times count back from `--at`, as everywhere.
        let at = start_of(later.window.at);
        let mut as_of = |time: Time| {
            whole.query.at = Some(At::Time(Time::Absolute(time.counted_from(at))));
            whole.shown_profile(source)
        };
        if let Some(until) = until {
            later = as_of(until)?;
        }
        // A series of dumps does not begin with an empty heap, so it is compared with its first dump.
        let first_dump = Time::Absolute(start_of(later.window.since));
        let is_series =
            later.traces.iter().all(Trace::is_from_dumps) && later.window.since < later.window.at;
        let since = since.or(is_series.then_some(first_dump));
        let base = match since.map(&mut as_of) {
            None | Some(Err(Error::NotCovered(_))) => before_anything(&later),
            Some(base) => base?,
        };
        if base.window.at > later.window.at {
            return Err(Error::Invalid("--since must come before --until and --at".to_owned()));
        }
        Ok(Self { base, later })
    }

    pub fn change(&self) -> i64 {
        self.later.total().wrapping_sub(self.base.total()) as i64
    }

    /// The stacks of both sides as two trees of the same shape, with the values of the base and of the later.
    pub fn trees(&self) -> [Tree; 2] {
        // Two builds may have two names, so one root serves for all.
        let traces: Vec<Trace> = self.later.traces.iter().take(1).cloned().collect();
        let trace = traces.first().map(|it| it.id).unwrap_or_default();
        let first_later = self.base.frames.len() as u32;
        let base = self.base.samples.iter().map(|it| Sample { trace, ..it.clone() });
        let later = self.later.samples.iter().map(|it| Sample {
            trace,
            frames: it.frames.iter().map(|frame| frame.saturating_add(first_later)).collect(),
            ..it.clone()
        });
        let mut both = Profile {
            traces,
            frames: [&self.base.frames[..], &self.later.frames].concat(),
            samples: base.chain(later).collect(),
            ..Profile::default()
        };
        // Each tree has the stacks of both sides, and those of the other side count as nothing.
        [[1, 0], [0, 1]].map(|[of_base, of_later]| {
            let base = self.base.samples.iter().map(|it| it.value * of_base);
            let values = base.chain(self.later.samples.iter().map(|it| it.value * of_later));
            both.samples.iter_mut().zip(values).for_each(|(sample, value)| sample.value = value);
            Tree::new(&both, false)
        })
    }

    /// The rows that differ, the largest change first, whichever way it goes.
    pub fn rows(&self, by: By, is_cumulative: bool) -> Vec<Row> {
        let mut sides: BTreeMap<String, [top::Row; 2]> = BTreeMap::new();
        for (side, profile) in [&self.base, &self.later].into_iter().enumerate() {
            for row in top::rows(profile, by, false) {
                // A process has another ID in another run.
                let name = row.name.rsplit_once(" (pid ").filter(|_| by == By::Process);
                let sum = &mut sides
                    .entry(name.map_or(&*row.name, |name| name.0).to_owned())
                    .or_default()[side];
                (sum.flat, sum.cumulative) = (sum.flat + row.flat, sum.cumulative + row.cumulative);
            }
        }
        let shown = |row: &top::Row| if is_cumulative { row.cumulative } else { row.flat };
        let rows = sides.into_iter().map(|(name, [before, after])| Row {
            name,
            before: shown(&before),
            after: shown(&after),
            flat_change: after.flat.wrapping_sub(before.flat) as i64,
            cumulative_change: after.cumulative.wrapping_sub(before.cumulative) as i64,
        });
        let mut rows: Vec<Row> = rows.filter(|row| row.before != row.after).collect();
        rows.sort_by_key(|row| Reverse(row.after.abs_diff(row.before)));
        rows
    }
}

/// An empty profile of the same traces, as they stood when the window of `profile` began.
fn before_anything(profile: &Profile) -> Profile {
    let mut window = profile.window;
    (window.until, window.at) = (window.since, window.since);
    Profile { metric: profile.metric, window, traces: profile.traces.clone(), ..Profile::default() }
}
