//! Leaves one entry for each bug, and none for what is trivial beside the rest.

use std::collections::HashMap;

use super::pools::HOTSPOT;
use super::suspect::Suspect;
use crate::analysis::explain::Finding;
use crate::survey::Kind;

/// A suspect with less than this share of its process's growth is trivial, and so is a finding with less than this.
const MIN_SUSPECT_SHARE: f64 = 0.01;
const MIN_FINDING_SHARE: f64 = 0.05;
/// A JVM's heap and its compiler grow as it warms up, so beside another cause they take this much to be listed.
const MIN_JVM_SHARE: f64 = 0.5;
/// Python hands freed objects out again without the allocator, so a few of those that leak were allocated by
/// innocent lines. A line takes this much to be listed.
const MIN_PYTHON_SHARE: f64 = 0.05;
/// A suspect of under a page is trivial beside a thousand times as much growth, steady or not.
const CRUMB_BYTES: u64 = 4096;

/// What has been left out. It still counts toward the rate.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Trifles {
    pub(super) count: usize,
    pub(super) bytes_per_second: f64,
}

#[derive(PartialEq, Eq, Hash)]
enum Owner {
    Process(u32),
    Cgroup(String),
}

/// Merges the suspects that have one cause. They come back fastest first.
pub(super) fn merge(mut suspects: Vec<Suspect>) -> Vec<Suspect> {
    let fastest_first =
        |a: &Suspect, b: &Suspect| b.bytes_per_second.total_cmp(&a.bytes_per_second);
    // A leaked thread is best shown by the stack that starts it.
    suspects
        .sort_by(|a, b| b.threads.is_some().cmp(&a.threads.is_some()).then(fastest_first(a, b)));
    let mut merged: Vec<Suspect> = Vec::new();
    for suspect in suspects {
        match merged.iter_mut().find(|it| it.has_same_cause(&suspect)) {
            Some(greater) => greater.absorb(suspect),
            None => merged.push(suspect),
        }
    }
    merged.sort_by(fastest_first);
    merged
}

/// Drops what is trivial in its process. `growth_bytes` is how much all the memory has grown.
pub(super) fn drop_trifles(
    suspects: &mut Vec<Suspect>,
    findings: &mut Vec<Finding>,
    growth_bytes: u64,
) -> Trifles {
    let owner =
        |it: &Finding| it.pid.map_or_else(|| Owner::Cgroup(it.owner.clone()), Owner::Process);
    let speeds = suspects.iter().map(|it| (Owner::Process(it.pid), it.bytes_per_second));
    // Each owner has the sum of its speeds, and the highest.
    let mut by_owner: HashMap<Owner, (f64, f64)> = HashMap::new();
    for (owner, speed) in speeds.chain(findings.iter().map(|it| (owner(it), it.speed()))) {
        let (sum, highest) = by_owner.entry(owner).or_default();
        (*sum, *highest) = (*sum + speed, highest.max(speed));
    }
    let fastest = by_owner.values().map(|&(_, highest)| highest).fold(0.0, f64::max);
    let is_lesser = |owner: Owner, speed: f64, least: f64| {
        by_owner.get(&owner).is_some_and(|&(sum, highest)| speed < highest && speed < least * sum)
    };
    let lesser_suspects = suspects.extract_if(.., |it| {
        let is_jvms_own = it.origin.is_none() && it.passes_through("libjvm")
            || it.pool.as_ref().is_some_and(|pool| pool.kind == HOTSPOT);
        let least = match it.is_of_python_objects() {
            _ if is_jvms_own => MIN_JVM_SHARE,
            true => MIN_PYTHON_SHARE,
            false => MIN_SUSPECT_SHARE,
        };
        is_lesser(Owner::Process(it.pid), it.bytes_per_second, least)
            || it.bytes < CRUMB_BYTES && it.bytes < growth_bytes / 1000
    });
    let mut dropped: Vec<f64> = lesser_suspects.map(|it| it.bytes_per_second).collect();
    let lesser_findings = findings.extract_if(.., |it| {
        let is_jvms_own = it.kind == Kind::JavaHeap || it.name.starts_with("HotSpot");
        // Each new thread, process and mapping costs the kernel a stack or page tables.
        is_lesser(
            owner(it),
            it.speed(),
            if is_jvms_own { MIN_JVM_SHARE } else { MIN_FINDING_SHARE },
        ) || it.kind == Kind::Kernel && it.speed() < fastest / 2.0
    });
    dropped.extend(lesser_findings.map(|it| it.speed()));
    Trifles { count: dropped.len(), bytes_per_second: dropped.iter().sum() }
}
