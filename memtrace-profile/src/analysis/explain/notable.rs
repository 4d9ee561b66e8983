//! Picks out the parts of one survey that are large enough to deserve a word.

use std::collections::BTreeMap;

use super::{Finding, Place, advice};
use crate::survey::{Kind, Part, Subject, Survey};

/// Less than this is nobody's problem. `render::explain::ALL_CLEAR` tells the reader this figure.
const MIN_BYTES: u64 = 8 << 20;
/// This many processes of one name are a pile.
pub(in crate::analysis) const MANY_WORKERS: u64 = 8;
const MAX_FINDINGS: usize = 8;

/// The share of the whole from which a part of this kind is a finding.
fn min_share(kind: Kind) -> Option<f64> {
    match kind {
        Kind::MallocFree | Kind::SharedMemory | Kind::Unexplained => Some(0.1),
        Kind::ThreadStacks | Kind::Sockets | Kind::Kernel | Kind::PageCache => Some(0.2),
        Kind::MallocInUse
        | Kind::Malloc
        | Kind::JavaHeap
        | Kind::GoHeap
        | Kind::PythonArenas
        | Kind::Mapped
        | Kind::Files
        | Kind::Process => Some(0.4),
        Kind::Cgroup => None,
    }
}

pub(super) fn of(survey: &Survey, subject: &Subject) -> Vec<Finding> {
    let root = &survey.root;
    let whole = root.bytes.max(root.held_bytes()) as f64;
    let is_large = |bytes: u64, share: f64| bytes >= MIN_BYTES && bytes as f64 >= share * whole;
    // Workers of one name have one fault, so their like parts are weighed together.
    let mut alike: BTreeMap<(Option<&str>, Kind, &str), Vec<Place<'_>>> = BTreeMap::new();
    for place in Place::all(root, subject) {
        let process = place.process.map(|process| &*process.name);
        alike.entry((process, place.part.kind, &place.part.name)).or_default().push(place);
    }
    let mut findings: Vec<Finding> = Vec::from_iter(alike.into_values().filter_map(|places| {
        let all = places.iter().map(Place::bytes).fold(0, u64::saturating_add);
        let largest = places.iter().max_by_key(|place| place.bytes())?;
        let mut finding =
            is_large(all, min_share(largest.part.kind)?).then(|| advice::on(largest))?;
        if places.len() > 1 {
            finding.add_the_like(places.len(), all);
        }
        Some(finding)
    }));
    let piles = workers(root)
        .into_iter()
        .filter(|&(_, (count, bytes))| count >= MANY_WORKERS && is_large(bytes, 0.4));
    findings.extend(piles.map(|(name, (count, bytes))| advice::on_workers(name, count, bytes)));
    if is_large(root.swapped_bytes, 0.1) {
        findings.push(advice::on_swap(root));
    }
    findings.sort_by_key(|finding| std::cmp::Reverse(finding.bytes));
    findings.truncate(MAX_FINDINGS);
    findings
}

/// The number and the bytes of a cgroup's processes, by their name.
pub(in crate::analysis) fn workers(root: &Part) -> BTreeMap<&str, (u64, u64)> {
    let mut by_name: BTreeMap<&str, (u64, u64)> = BTreeMap::new();
    for process in root
        .parts
        .iter()
        .filter(|part| part.kind == Kind::Process && part.name != Part::UNNAMED_PROCESSES)
    {
        let (count, bytes) = by_name.entry(&process.name).or_default();
        *count = count.saturating_add(process.count.unwrap_or(1));
        *bytes = bytes.saturating_add(process.held_bytes());
    }
    by_name
}
