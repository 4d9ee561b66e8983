//! Finds the leaks among one process's stacks, and makes one finding of many that share a function.

use std::collections::BTreeMap;

use super::verdict::{Growth, could_contribute, judge};
use crate::analysis::labels::Labels;
use crate::profile::{Sample, Slice};

/// How many stacks make a spread: that allocate in one function, or that only pass through it.
const MANY_CALLERS: usize = 4;
const MANY_CALLEES: usize = 8;
/// A few leaks that explain this much of a function's growth stay findings of their own.
const EXPLAINED: f64 = 0.7;

/// All of a program passes through these.
const ENTRIES: [&str; 9] = [
    "[truncated]",
    "_start",
    "main",
    "__libc_start",
    "libc_start",
    "clone",
    "__clone",
    "start_thread",
    "std::rt::",
];
/// These allocate for whoever calls them, and so does any function with `alloc` in its name.
const LIBRARIES: [&str; 12] = [
    "std::",
    "__gnu_cxx::",
    "core::",
    "hashbrown::",
    "<",
    "operator new",
    "strdup",
    "strndup",
    "__",
    "java.",
    "jdk.",
    "sun.",
];

pub(super) struct Finding<'a> {
    /// The one that has kept the most comes first.
    pub(super) samples: Vec<&'a Sample>,
    pub(super) function: usize,
    pub(super) history: Vec<Slice>,
    pub(super) growth: Growth,
}

struct Candidate<'a> {
    sample: &'a Sample,
    /// The functions that say something of who leaks, innermost first.
    functions: Vec<usize>,
    alone: Option<Growth>,
    is_claimed: bool,
}

pub(super) fn is_telling(name: &str) -> bool {
    let is_entry = |entry: &&str| {
        name.strip_prefix(entry).is_some_and(|rest| *entry != "main" || rest.is_empty())
    };
    !ENTRIES.iter().any(is_entry)
        && !LIBRARIES.iter().any(|prefix| name.starts_with(prefix))
        && !name.to_lowercase().contains("alloc")
}

pub(super) fn find<'a>(samples: &[&'a Sample], labels: &Labels) -> Vec<Finding<'a>> {
    let mut telling = vec![None; labels.all.len()];
    let candidates = samples.iter().filter_map(|&sample| {
        let alone = judge(&sample.history);
        (alone.is_some() || could_contribute(&sample.history)).then(|| {
            let functions = labels.of(sample).rev();
            let functions = functions.filter(|&label| {
                *telling[label].get_or_insert_with(|| is_telling(labels.text(label)))
            });
            Candidate { sample, functions: functions.collect(), alone, is_claimed: false }
        })
    });
    let mut candidates: Vec<Candidate<'a>> = candidates.collect();
    let mut findings = spreads(&mut candidates, 1, MANY_CALLERS);
    findings.extend(spreads(&mut candidates, usize::MAX, MANY_CALLEES));
    findings.extend(candidates.iter().filter(|candidate| !candidate.is_claimed).filter_map(
        |candidate| {
            let Candidate { sample, functions, alone, .. } = candidate;
            let function = functions.first().copied().or(labels.of(sample).next_back())?;
            Some(Finding {
                samples: vec![sample],
                function,
                history: sample.history.clone(),
                growth: (*alone)?,
            })
        },
    ));
    findings
}

/// Claims the stacks that leak together through one of their innermost `reach` functions.
fn spreads<'a>(candidates: &mut [Candidate<'a>], reach: usize, many: usize) -> Vec<Finding<'a>> {
    // For each function, its stacks, and how far it is from their allocations.
    let mut through: BTreeMap<usize, (Vec<usize>, usize)> = BTreeMap::new();
    for (index, candidate) in
        candidates.iter().enumerate().filter(|(_, candidate)| !candidate.is_claimed)
    {
        for (distance, &function) in candidate.functions.iter().take(reach).enumerate() {
            let (members, distances) = through.entry(function).or_default();
            if members.last() != Some(&index) {
                members.push(index);
                *distances += distance;
            }
        }
    }
    let mut through: Vec<_> =
        through.into_iter().filter(|(_, (members, _))| members.len() >= many).collect();
    // The narrowest function first, and of a chain of callers the innermost.
    through.sort_by_key(|(_, (members, distances))| (members.len(), *distances));

    let mut findings = Vec::new();
    for (function, (mut members, _)) in through {
        members.retain(|&index| !candidates[index].is_claimed);
        let mut samples: Vec<&Sample> =
            members.iter().map(|&index| candidates[index].sample).collect();
        let history = sum(&samples);
        let Some(growth) = judge(&history).filter(|_| members.len() >= many) else { continue };
        let alone: Vec<f64> = members
            .iter()
            .filter_map(|&index| Some(candidates[index].alone?.bytes_per_second))
            .collect();
        if alone.len() < many && alone.iter().sum::<f64>() >= EXPLAINED * growth.bytes_per_second {
            continue;
        }
        members.iter().for_each(|&index| candidates[index].is_claimed = true);
        let lately = |sample: &Sample| {
            sample.history[sample.history.len() / 2..].iter().map(|slice| slice.kept).sum::<u64>()
        };
        samples.sort_by_cached_key(|sample| std::cmp::Reverse(lately(sample)));
        findings.push(Finding { samples, function, history, growth });
    }
    findings
}

fn sum(samples: &[&Sample]) -> Vec<Slice> {
    let mut sums = samples.first().map(|sample| sample.history.clone()).unwrap_or_default();
    for sample in samples.iter().skip(1) {
        for (sum, slice) in sums.iter_mut().zip(&sample.history) {
            sum.held += slice.held;
            sum.kept += slice.kept;
            sum.kept_variance += slice.kept_variance;
            sum.freed_at_this_age += slice.freed_at_this_age;
        }
    }
    sums
}
