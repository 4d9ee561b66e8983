//! The parts of the latest surveys, as metrics.

use std::collections::{BTreeMap, HashMap};

use memtrace_profile::record::SurveyUpdate;
use memtrace_profile::survey::{self, Part, Subject, Usage};
use memtrace_profile::trace::TraceId;

use super::exposition::{Family, Kind};
use super::metrics::{SUM, Workload, by_workload, labels};

/// What is kept of one subject's latest survey.
struct Latest {
    subject: Subject,
    workload: Workload,
    /// Only the innermost parts count, so that the kinds add up.
    by_kind: BTreeMap<survey::Kind, u64>,
    /// What the last census found free, which stands in until the next.
    free_bytes: u64,
    reclaimable_bytes: u64,
    swapped_bytes: u64,
    usage: Option<Usage>,
}

/// A process is known by its trace, and a cgroup by its path.
type Key = (Option<TraceId>, Option<String>);

#[derive(Default)]
pub(super) struct PartMetrics(HashMap<Key, Latest>);

fn key(subject: &Subject) -> Key {
    (subject.trace, subject.cgroup.clone().filter(|_| subject.is_cgroup()))
}

fn by_kind(root: &Part) -> BTreeMap<survey::Kind, u64> {
    let mut sums: BTreeMap<survey::Kind, u64> = BTreeMap::new();
    for part in root.all().filter(|part| part.parts.is_empty()) {
        *sums.entry(part.kind).or_default() += part.bytes;
    }
    sums
}

impl PartMetrics {
    pub(super) fn observe(
        &mut self,
        SurveyUpdate { subject, survey }: &SurveyUpdate,
        workload: Workload,
    ) {
        let before = self.0.remove(&key(subject));
        let Some(survey) = survey else { return };
        let mut by_kind = by_kind(&survey.root);
        // A survey without a census must not make one series drop to nothing, and another jump.
        let free_bytes = match (survey.has_census(), before) {
            (false, Some(before)) if before.by_kind.contains_key(&survey::Kind::MallocInUse) => {
                let whole = by_kind.remove(&survey::Kind::Malloc).unwrap_or(0);
                let free = before.free_bytes.min(whole);
                by_kind.extend([
                    (survey::Kind::MallocFree, free),
                    (survey::Kind::MallocInUse, whole - free),
                ]);
                before.free_bytes
            }
            _ => by_kind.get(&survey::Kind::MallocFree).copied().unwrap_or(0),
        };
        let Part { reclaimable_bytes, swapped_bytes, .. } = survey.root;
        let (subject, usage) = (subject.clone(), survey.usage);
        self.0.insert(
            key(&subject),
            Latest {
                subject,
                workload,
                by_kind,
                free_bytes,
                reclaimable_bytes,
                swapped_bytes,
                usage,
            },
        );
    }

    pub(super) fn forget(&mut self, trace: TraceId) {
        self.0.remove(&(Some(trace), None));
    }

    pub(super) fn families(&self) -> [Family; 5] {
        // A process whose cgroup is surveyed is a part of that.
        let is_root = |it: &&Latest| {
            it.subject.is_cgroup() || !self.0.contains_key(&(None, it.subject.cgroup.clone()))
        };
        let roots = || self.0.values().filter(is_root);
        let mut parts: BTreeMap<(&Workload, survey::Kind), u64> = BTreeMap::new();
        for latest in roots() {
            latest.by_kind.iter().for_each(|(&kind, bytes)| {
                *parts.entry((&latest.workload, kind)).or_default() += bytes
            });
        }
        let parts = parts.into_iter().map(|((workload, kind), bytes)| {
            ([labels(workload), vec![("part", kind.name().to_owned())]].concat(), bytes as f64)
        });
        let gauge =
            |name, help, combine: fn(f64, f64) -> f64, value: fn(&Latest) -> Option<f64>| {
                let values = roots().filter_map(|it| Some((&it.workload, value(it)?)));
                by_workload(name, help, combine, values)
            };
        [
            Family {
                kind: Kind::Gauge,
                name: "part_bytes",
                help: "Resident memory, by the parts of `memtrace explain`.",
                series: parts.collect(),
            },
            gauge(
                "reclaimable_bytes",
                "The share of those parts that the kernel can reclaim.",
                SUM,
                |it| Some(it.reclaimable_bytes as f64),
            ),
            gauge("swapped_bytes", "Memory in swap, which is in none of the parts.", SUM, |it| {
                Some(it.swapped_bytes as f64)
            }),
            gauge(
                "working_set_bytes",
                "The working set of containers and services, as the kubelet counts it.",
                SUM,
                |it| Some(it.usage.filter(|_| it.subject.is_cgroup())?.working_set_bytes as f64),
            ),
            gauge(
                "unreclaimable_limit_ratio",
                "The largest share of its limit that a cgroup holds and the kernel cannot reclaim.",
                f64::max,
                |it| it.usage?.fullness(),
            ),
        ]
    }
}
