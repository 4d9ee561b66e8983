//! Memory over time, divided by the kind of part, as a stacked timeline draws it.

use std::collections::BTreeMap;

use serde::Serialize;

use super::borrow_census;
use crate::survey::{Kind, Part, Series};
use crate::time::UnixMs;

type Amounts = BTreeMap<Kind, u64>;

/// The sum of some subjects at the same moments. A band is one kind of part through all those moments.
#[derive(Debug, Default, Serialize)]
pub struct Bands(Vec<(Kind, Vec<u64>)>);

impl Bands {
    pub fn new(series: &[Series], moments: &[UnixMs]) -> Self {
        let mut bands: BTreeMap<Kind, Vec<u64>> = BTreeMap::new();
        for series in series {
            let surveys = divided(series);
            let end = series.subject.end.map_or(UnixMs::MAX, |end| end.at_ms.saturating_add(1000));
            // Moments are whole seconds, so a subject lives throughout its first second and its last.
            let life = series.subject.started_ms.saturating_sub(1000)..=end;
            for (index, &moment) in moments.iter().enumerate().filter(|(_, it)| life.contains(it)) {
                // Nothing is known of the time between two surveys, so the earlier one holds until the next. The first
                // also stands for the few seconds before it.
                let known =
                    surveys.partition_point(|(at_ms, _)| *at_ms <= moment).saturating_sub(1);
                for (&kind, &bytes) in
                    surveys.get(known).into_iter().flat_map(|(_, amounts)| amounts)
                {
                    let sum =
                        &mut bands.entry(kind).or_insert_with(|| vec![0; moments.len()])[index];
                    *sum = sum.saturating_add(bytes);
                }
            }
        }
        bands.retain(|_, band| band.iter().any(|&bytes| bytes > 0));
        let mut bands: Vec<_> = bands.into_iter().collect();
        // What the kernel can reclaim goes on top, since only the bands below it can bring an OOM kill.
        bands.sort_by_key(|&(kind, _)| {
            (matches!(kind, Kind::Files | Kind::PageCache), kind == Kind::Process)
        });
        Self(bands)
    }
}

/// Each survey's moment and amounts. One without a census of its own takes the free memory from the last.
fn divided(series: &Series) -> Vec<(UnixMs, Amounts)> {
    let (mut census, mut divided) = (None, Vec::new());
    for survey in &series.surveys {
        census = survey.has_census().then_some(&survey.root).or(census);
        let (mut root, mut amounts) = (survey.root.clone(), Amounts::new());
        if let Some(census) = census {
            borrow_census(&mut root, census);
        }
        add(&root, &mut amounts);
        divided.push((survey.at_ms, amounts));
    }
    divided
}

fn add(part: &Part, amounts: &mut Amounts) {
    if matches!(part.kind, Kind::Cgroup | Kind::Process) && !part.parts.is_empty() {
        return part.parts.iter().for_each(|part| add(part, amounts));
    }
    let free = part.part(Kind::MallocFree).map_or(0, |free| free.bytes.min(part.bytes));
    // What a process has added since its own last survey will have its parts at the next, so it is not unexplained.
    let kind = if part.name == Part::ADDED { Kind::Process } else { part.kind };
    for (kind, bytes) in [(kind, part.bytes - free), (Kind::MallocFree, free)] {
        let sum = amounts.entry(kind).or_default();
        *sum = sum.saturating_add(bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::survey::{Subject, Survey};
    use crate::trace::{End, EndReason};

    #[test]
    fn bands_add_up_keep_the_last_census_and_end_with_their_subject() {
        let survey = |at_ms, heap| {
            let parts = vec![heap, Part::new(Kind::Files, "files", 5)];
            Survey { at_ms, root: Part::sum(Kind::Process, "p", parts), ..Survey::default() }
        };
        let census =
            vec![Part::new(Kind::MallocInUse, "used", 10), Part::new(Kind::MallocFree, "free", 30)];
        let series = Series {
            subject: Subject {
                started_ms: 1500,
                end: Some(End { at_ms: 4000, reason: EndReason::OomKilled }),
                ..Subject::default()
            },
            surveys: vec![
                survey(1000, Part::sum(Kind::Malloc, "malloc", census)),
                survey(3000, Part::new(Kind::Malloc, "malloc", 100)),
            ],
        };
        assert_eq!(
            Bands::new(&[series], &[0, 2000, 3000, 9000]).0,
            [
                (Kind::Malloc, vec![0, 10, 70, 0]),
                (Kind::MallocFree, vec![0, 30, 30, 0]),
                (Kind::Files, vec![0, 5, 5, 0]),
            ]
        );
    }
}
