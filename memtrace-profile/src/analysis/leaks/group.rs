//! Finds the leaks among one process's stacks, and makes one finding of many that share a function.

use std::collections::BTreeMap;

use super::verdict::{Growth, Shape, could_contribute, judge};
use super::{doubling, origin};
use crate::analysis::labels::Labels;
use crate::profile::{Frame, Profile, Sample, Slice};
use crate::record::CodeKind;

/// This many stacks that allocate in the same function become one finding.
const MANY_CALLERS: usize = 4;
/// This many stacks that only pass through the same function become one finding.
const MANY_CALLEES: usize = 8;
/// A few leaks that explain this much of a function's growth stay findings of their own.
const EXPLAINED: f64 = 0.7;

/// Every stack of a program passes through these functions, so they say nothing about who leaks.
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
/// Functions with these prefixes allocate for whoever calls them, and so does
/// any function with `alloc` in its name.
const LIBRARIES: [&str; 13] = [
    "runtime.",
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
    /// The stacks of the finding. The one that has kept the most lately comes first.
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

/// Whether a history could be part of a finding, alone or with others. [`find`] ignores all the rest.
pub(super) fn could_leak(history: &[Slice]) -> bool {
    could_contribute(history) || judge(history).or_else(|| doubling::judge(history, true)).is_some()
}

/// `is_filling` says that the process's resident memory grows steadily.
pub(super) fn find<'a>(
    samples: &[&'a Sample],
    profile: &Profile,
    labels: &Labels,
    is_filling: bool,
) -> Vec<Finding<'a>> {
    let mut telling = vec![None; labels.len()];
    let candidates = samples.iter().filter_map(|&sample| {
        let alone = judge(&sample.history).or_else(|| doubling::judge(&sample.history, is_filling));
        (alone.is_some() || could_contribute(&sample.history)).then(|| {
            let has_python = profile.frames_of(sample).any(|frame| frame.kind == CodeKind::Python);
            let frames = labels.of(sample).rev().zip(profile.frames_of(sample).rev());
            // Every stack of a Python service passes through its interpreter and its framework.
            let own = frames.filter(|(_, frame)| !has_python || origin::is_users_python(frame));
            let functions = own.map(|(label, _)| label).filter(|&label| {
                *telling[label].get_or_insert_with(|| is_telling(labels.text(label)))
            });
            Candidate { sample, functions: functions.collect(), alone, is_claimed: false }
        })
    });
    let mut candidates: Vec<Candidate<'a>> = candidates.collect();
    let mut findings = lines(&mut candidates, profile, labels);
    findings.extend(spreads(&mut candidates, 1, MANY_CALLERS));
    findings.extend(spreads(&mut candidates, usize::MAX, MANY_CALLEES));
    findings.extend(candidates.iter().filter(|candidate| !candidate.is_claimed).filter_map(
        |candidate| {
            let Candidate { sample, functions, alone, .. } = candidate;
            let line = blamed(sample, profile).and_then(|frame| labels.of_function(frame));
            let function = line.or(functions.first().copied()).or(labels.of(sample).next_back())?;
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

fn blamed<'a>(sample: &'a Sample, profile: &'a Profile) -> Option<&'a Frame> {
    origin::line_to_blame(&Vec::from_iter(profile.frames_of(sample)))
}

/// Claims the stacks that leak together from one line of Python, Go or JavaScript.
fn lines<'a>(
    candidates: &mut [Candidate<'a>],
    profile: &Profile,
    labels: &Labels,
) -> Vec<Finding<'a>> {
    let mut by_line: BTreeMap<_, (&Frame, Vec<usize>)> = BTreeMap::new();
    for (index, Candidate { sample, alone, .. }) in candidates.iter().enumerate() {
        // A table that is replaced by a larger one has a history of another kind.
        if let Some(frame) =
            blamed(sample, profile).filter(|_| alone.is_none_or(|it| it.shape == Shape::Blocks))
        {
            by_line.entry((&frame.file, frame.line)).or_insert((frame, Vec::new())).1.push(index);
        }
    }
    // Once V8 inlines a function, its stacks stop growing and its caller's take over. They are one leak.
    let mut stopped: BTreeMap<_, Vec<usize>> = BTreeMap::new();
    for (frame, members) in by_line.values().filter(|(frame, _)| frame.kind == CodeKind::Jit) {
        if judge(&sum(candidates, members)).is_none() {
            for &index in members {
                let callers =
                    profile.frames_of(candidates[index].sample).take_while(|it| it != frame);
                if let Some(caller) = origin::line_to_blame(&Vec::from_iter(callers)) {
                    stopped.entry((&caller.file, caller.line)).or_default().push(index);
                }
            }
        }
    }
    let finding = |(line, (frame, own)): (_, (&Frame, Vec<usize>))| {
        let alone = judge(&sum(candidates, &own))?;
        let together = [&own[..], &stopped.remove(&line).unwrap_or_default()].concat();
        let (members, growth) =
            judge(&sum(candidates, &together)).map_or((own, alone), |it| (together, it));
        let (history, function) = (sum(candidates, &members), labels.of_function(frame)?);
        Some(Finding { samples: claim(candidates, &members), function, history, growth })
    };
    by_line.into_iter().filter_map(finding).collect()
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
        let history = sum(candidates, &members);
        let Some(growth) = judge(&history).filter(|_| members.len() >= many) else { continue };
        let alone: Vec<f64> = members
            .iter()
            .filter_map(|&index| Some(candidates[index].alone?.bytes_per_second))
            .collect();
        if alone.len() < many && alone.iter().sum::<f64>() >= EXPLAINED * growth.bytes_per_second {
            continue;
        }
        findings.push(Finding { samples: claim(candidates, &members), function, history, growth });
    }
    findings
}

/// Returns the stacks of the `members`, with the one that has kept the most lately first.
fn claim<'a>(candidates: &mut [Candidate<'a>], members: &[usize]) -> Vec<&'a Sample> {
    members.iter().for_each(|&index| candidates[index].is_claimed = true);
    let mut samples: Vec<&Sample> = members.iter().map(|&index| candidates[index].sample).collect();
    let lately = |sample: &Sample| {
        sample.history[sample.history.len() / 2..].iter().map(|slice| slice.kept).sum::<u64>()
    };
    samples.sort_by_cached_key(|sample| std::cmp::Reverse(lately(sample)));
    samples
}

fn sum(candidates: &[Candidate<'_>], members: &[usize]) -> Vec<Slice> {
    let mut samples = members.iter().map(|&index| candidates[index].sample);
    let mut sums = samples.next().map(|sample| sample.history.clone()).unwrap_or_default();
    for sample in samples {
        for (sum, slice) in sums.iter_mut().zip(&sample.history) {
            sum.held += slice.held;
            sum.kept += slice.kept;
            sum.kept_variance += slice.kept_variance;
            sum.freed_at_this_age += slice.freed_at_this_age;
        }
    }
    sums
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each finding's function and number of stacks, for folded stacks that keep so many bytes in
    /// every second of a minute.
    fn findings(stacks: impl IntoIterator<Item = (String, u64)>) -> Vec<(String, usize)> {
        let mut profile = Profile::default();
        for (stack, kept) in stacks {
            let first = profile.frames.len() as u32;
            let frame = |name: &str| Frame { function: Some(name.to_owned()), ..Frame::default() };
            profile.frames.extend(stack.split(';').map(frame));
            let slice =
                |second| Slice { seconds: 1, held: second * kept, kept, ..Slice::default() };
            profile.samples.push(Sample {
                frames: (first..profile.frames.len() as u32).collect(),
                history: (1..=60).map(slice).collect(),
                ..Sample::default()
            });
        }
        let labels = Labels::by_function(&profile);
        let found = find(&profile.samples.iter().collect::<Vec<_>>(), &profile, &labels, false);
        found
            .iter()
            .map(|finding| (labels.text(finding.function).to_owned(), finding.samples.len()))
            .collect()
    }

    /// `count` leaking stacks, made by putting a number in the place of `#`.
    fn leaks(pattern: &str, count: usize) -> impl Iterator<Item = (String, u64)> {
        (0..count).map(move |number| (pattern.replace('#', &number.to_string()), 100))
    }

    #[test]
    fn many_callers_of_one_leaking_function_are_one_finding() {
        let pattern = "main;caller#;remember;xmalloc";
        assert_eq!(findings(leaks(pattern, MANY_CALLERS)), [("remember".to_owned(), MANY_CALLERS)]);
        assert_eq!(findings(leaks(pattern, MANY_CALLERS - 1)).len(), MANY_CALLERS - 1);
    }

    #[test]
    fn many_leaks_under_one_function_are_blamed_on_the_innermost_that_they_share() {
        let found = findings(leaks("main;serve;parse;node#", MANY_CALLEES));
        assert_eq!(found, [("parse".to_owned(), MANY_CALLEES)]);
    }

    #[test]
    fn leaks_that_share_only_main_and_library_code_stay_apart() {
        let found = findings(leaks("main;task#;std::vector::push_back;operator new", 10));
        assert_eq!(found, (0..10).map(|task| (format!("task{task}"), 1)).collect::<Vec<_>>());
    }

    #[test]
    fn a_javascript_leak_stays_one_finding_when_its_function_is_inlined() {
        let frame = |name: &str, line| Frame {
            kind: CodeKind::Jit,
            function: Some(name.to_owned()),
            file: Some("/srv/app.js".to_owned()),
            line: Some(line),
            ..Frame::default()
        };
        let sample = |frames: &[u32], leaking: std::ops::Range<u32>| {
            let kept = |second| 100 * u64::from(leaking.contains(&second));
            let history =
                (0..60).map(|second| Slice { seconds: 1, kept: kept(second), ..Slice::default() });
            Sample { frames: frames.to_vec(), history: history.collect(), ..Sample::default() }
        };
        let frames = vec![frame("handle", 9), frame("remember", 3)];
        let samples = vec![sample(&[0, 1], 0..30), sample(&[0], 30..60)];
        let profile = Profile { frames, samples, ..Profile::default() };
        let labels = Labels::by_function(&profile);
        let found = find(&Vec::from_iter(&profile.samples), &profile, &labels, false);
        let found: Vec<_> = found
            .iter()
            .map(|it| (labels.text(it.function), it.growth.bytes, it.growth.seconds))
            .collect();
        assert_eq!(found, [("handle", 6000, 60)]);
    }

    #[test]
    fn a_stack_that_keeps_nothing_joins_no_finding() {
        let stacks =
            leaks("caller#;remember", MANY_CALLERS).chain([("idle;remember".to_owned(), 0)]);
        assert_eq!(findings(stacks), [("remember".to_owned(), MANY_CALLERS)]);
    }

    #[test]
    fn a_stack_with_no_telling_function_is_named_by_its_innermost_frame() {
        assert_eq!(findings(leaks("main;strdup", 1)), [("strdup".to_owned(), 1)]);
    }
}
