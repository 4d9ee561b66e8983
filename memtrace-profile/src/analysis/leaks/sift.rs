//! Leaves one entry for each bug, and none for what is trivial beside the rest.

use super::pools::HOTSPOT;
use super::suspect::Suspect;
use crate::analysis::explain::advice::Finding;
use crate::survey::Kind;

/// A suspect with less than this share of its process's growth is trivial, and so is a finding with less than this.
const MIN_SUSPECT_SHARE: f64 = 0.01;
const MIN_FINDING_SHARE: f64 = 0.05;
/// A JVM's heap and its compiler grow as it warms up, so beside another cause they take this much to be listed.
const MIN_JVM_SHARE: f64 = 0.5;
/// A suspect of under a page is trivial beside a thousand times as much growth, steady or not.
const CRUMB_BYTES: u64 = 4096;

/// What has been left out. It still counts toward the rate.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Trifles {
    pub(super) count: usize,
    pub(super) bytes_per_second: f64,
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
    let speed = |finding: &Finding| finding.bytes_per_second.unwrap_or(0.0);
    let speeds = suspects
        .iter()
        .map(|it| (Some(it.pid), it.bytes_per_second))
        .chain(findings.iter().map(|it| (it.pid, speed(it))));
    let speeds: Vec<(Option<u32>, f64)> = speeds.collect();
    // A finding about a whole cgroup is weighed against everything.
    let total = |pid: Option<u32>| -> f64 {
        speeds.iter().filter(|it| pid.is_none() || it.0 == pid).map(|it| it.1).sum()
    };
    let lesser_suspects = suspects.extract_if(.., |it| {
        let is_jvms_own = it.origin.is_none() && it.passes_through("libjvm")
            || it.pool.as_ref().is_some_and(|pool| pool.kind == HOTSPOT);
        let least = if is_jvms_own { MIN_JVM_SHARE } else { MIN_SUSPECT_SHARE };
        let is_fastest =
            speeds.iter().all(|other| other.0 != Some(it.pid) || other.1 <= it.bytes_per_second);
        !is_fastest && it.bytes_per_second < least * total(Some(it.pid))
            || it.bytes < CRUMB_BYTES && it.bytes < growth_bytes / 1000
    });
    let mut dropped: Vec<f64> = lesser_suspects.map(|it| it.bytes_per_second).collect();
    let lesser_findings = findings.extract_if(.., |it| {
        let is_jvms_own = it.kind == Kind::JavaHeap || it.name.starts_with("HotSpot");
        speed(it) < total(it.pid) * if is_jvms_own { MIN_JVM_SHARE } else { MIN_FINDING_SHARE }
    });
    dropped.extend(lesser_findings.map(|it| speed(&it)));
    Trifles { count: dropped.len(), bytes_per_second: dropped.iter().sum() }
}
