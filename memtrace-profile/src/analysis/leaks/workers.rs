//! Finds growth that lies in no traced process's own parts: processes that pile up, and those of a cgroup
//! that are not traced.

use std::collections::{BTreeMap, BTreeSet};

use super::levels::Level;
use super::parts::Judged;
use crate::analysis::explain::notable::workers;
use crate::analysis::explain::{Finding, advice};
use crate::survey::{Kind, Part, Series, Survey};
use crate::time::{UnixMs, start_of};
use crate::trace::{Summary, TraceId};
use crate::units::{duration, rate};

/// So many more processes of one name are a pile.
const MIN_MORE: i64 = 4;
const MIN_BYTES: u64 = 1 << 20;
/// The traces are counted at this many moments of a window.
const MOMENTS: u64 = 24;

/// The number and the bytes of the processes of one name.
struct Pile<'a> {
    name: &'a str,
    count: Level,
    bytes: Level,
}

impl Pile<'_> {
    fn finding(&self) -> Option<Finding> {
        let growth = self.count.judge().filter(|_| self.count.change() >= MIN_MORE)?;
        let advice = advice::on_workers(self.name, self.count.last(), self.bytes.last());
        let each = self.bytes.last() as f64 / self.count.last().max(1) as f64;
        let (more, time) = (self.count.change(), duration(self.count.milliseconds()));
        Some(Finding {
            bytes: (each * more as f64) as u64,
            bytes_per_second: Some(growth.bytes_per_second * each),
            text: format!("{} That is {more} more than {time} ago.", advice.text),
            remedy: format!(
                "See why their parent starts them and they never end. {}",
                advice.remedy
            ),
            ..advice
        })
    }
}

/// Judges a cgroup's processes by their names. Those of the `traced` have been judged one by one.
pub(super) fn judge_cgroup(series: &Series, traced: &[&Series], judged: &mut Judged) {
    let tallies: Vec<_> =
        series.surveys.iter().map(|survey| (survey.at_ms, workers(&survey.root))).collect();
    let names: BTreeSet<&str> =
        tallies.iter().flat_map(|(_, tally)| tally.keys().copied()).collect();
    for name in names {
        let level = |figure: fn((u64, u64)) -> u64| -> Level {
            tallies
                .iter()
                .map(|(at_ms, tally)| (*at_ms, tally.get(name).copied().map_or(0, figure)))
                .collect()
        };
        let pile = Pile { name, count: level(|it| it.0), bytes: level(|it| it.1) };
        // Past the first few processes, a survey has only the sum of each name.
        let is_traced = |part: &Part| {
            traced.iter().any(|it| {
                part.pid.map_or(it.subject.name == name, |pid| it.subject.pid == Some(pid))
            })
        };
        let is_untraced =
            |part: &&Part| part.kind == Kind::Process && part.name == name && !is_traced(part);
        let sum = |survey: &Survey| {
            survey.root.parts.iter().filter(is_untraced).map(Part::held_bytes).sum()
        };
        let untraced: Level =
            series.surveys.iter().map(|survey| (survey.at_ms, sum(survey))).collect();
        let piling = pile.finding();
        let change = piling.as_ref().map_or(untraced.change(), |it| it.bytes as i64);
        let finding = piling.or_else(|| {
            let growth = untraced.judge().filter(|growth| growth.bytes >= MIN_BYTES)?;
            let (speed, time) =
                (rate(growth.bytes_per_second), duration(u64::from(growth.seconds) * 1000));
            let mut finding = advice::on_untraced(name, &series.subject, growth.bytes);
            finding.text += &format!(" It has grown by {speed} for {time}.");
            Some(Finding { bytes_per_second: Some(growth.bytes_per_second), ..finding })
        });
        add(name, change, finding, judged);
    }
}

/// Judges the traced processes that are in no surveyed cgroup, by when each began and ended.
pub(super) fn judge_traces(
    summaries: &[&Summary],
    shares: &BTreeMap<TraceId, u64>,
    window: [UnixMs; 2],
    judged: &mut Judged,
) {
    let mut by_name: BTreeMap<&str, Vec<&Summary>> = BTreeMap::new();
    summaries
        .iter()
        .for_each(|summary| by_name.entry(&summary.trace.name).or_default().push(summary));
    let [since, at] = window;
    // The processes of a recording all end in its last moments.
    let moments = || {
        (0..=MOMENTS).map(|step| since + 1000 + at.saturating_sub(since + 3000) * step / MOMENTS)
    };
    for (name, summaries) in by_name.into_iter().filter(|(_, all)| all.len() as i64 > MIN_MORE) {
        let level = |figure: &dyn Fn(&Summary) -> u64| -> Level {
            let is_alive = |it: &Summary, moment| {
                it.trace.started_ms <= moment && moment <= start_of(it.totals.end)
            };
            let sum = |moment| {
                summaries.iter().filter(|it| is_alive(it, moment)).map(|it| figure(it)).sum()
            };
            moments().map(|moment| (moment, sum(moment))).collect()
        };
        let bytes = |it: &Summary| {
            shares.get(&it.trace.id).copied().unwrap_or(it.totals.levels.anonymous_bytes)
        };
        if let Some(finding) = (Pile { name, count: level(&|_| 1), bytes: level(&bytes) }).finding()
        {
            add(name, finding.bytes as i64, Some(finding), judged);
        }
    }
}

fn add(name: &str, change: i64, finding: Option<Finding>, judged: &mut Judged) {
    judged.account.add(Kind::Process, &format!("processes named {name}"), change, 0);
    judged.findings.extend(finding);
}
