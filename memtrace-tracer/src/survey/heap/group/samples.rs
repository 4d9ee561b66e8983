//! The blocks that a trace has recorded, which tie the heap to the stacks that allocate today.

use std::cmp::Reverse;
use std::ops::Range;

use foldhash::{HashMap, HashSet};
use memtrace_common::ledger::StackHash;
use memtrace_common::sampling::RawWeight;
use memtrace_profile::survey::heap::{Call, Group, Likeness, SampledStack};
use memtrace_profile::survey::reach::Reach;

use crate::survey::heap::table::blocks::{BlockId, Blocks};

/// So many samples of one stack tell its shares to within a few percent.
const MAX_OF_ONE_STACK: usize = 1024;
const MAX_SAMPLES: usize = 1 << 16;
const MAX_STACKS: usize = 64;
/// A likeness needs this many samples, whose stacks all share this many of their innermost functions.
const MIN_SAMPLES: usize = 3;
const MIN_FUNCTIONS: usize = 3;
/// A group whose samples have more stacks than this is given no likeness, without a look at their names.
const MAX_STACKS_OF_GROUP: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Sample {
    address: u64,
    stack: StackHash,
    born: u32,
    /// What the sample stands for. The trace does not keep the size of the block itself.
    bytes: u64,
    objects: u64,
}

impl Sample {
    pub(crate) fn new(address: u64, stack: StackHash, born: u32, weight: RawWeight) -> Self {
        Self { address, stack, born, bytes: weight.bytes, objects: weight.objects }
    }

    /// The number of objects was rounded up or down, so the size lies between these.
    fn sizes(&self) -> Range<u64> {
        self.bytes / self.objects.saturating_add(1)
            ..self.bytes / self.objects.saturating_sub(1).max(1)
    }

    /// A trace that rests between bursts misses frees, so the address may have gone to another block.
    fn block(&self, blocks: &Blocks) -> Option<BlockId> {
        let (block, sizes) = (blocks.locate(self.address)?.block, self.sizes());
        (sizes.start..=sizes.end.saturating_mul(2).saturating_add(32))
            .contains(&blocks.size(block))
            .then_some(block)
    }
}

/// What a scan asks of a process's trace.
pub(in crate::survey) trait Trace {
    fn each_sample(&self, visit: &mut dyn FnMut(Sample));

    /// The innermost calls of each stack. A stack that has no names has none.
    fn calls(&self, stacks: &[StackHash]) -> Vec<Vec<Call>>;
}

#[derive(Default)]
pub(in crate::survey) struct Samples {
    kept: Vec<Sample>,
    /// What each stack holds, also in the samples that were not kept.
    bytes: HashMap<StackHash, u64>,
}

impl Samples {
    /// The kernel's table is in the order of a hash, so the first samples of a stack are a fair choice.
    pub(in crate::survey) fn take(trace: &dyn Trace) -> Self {
        let (mut samples, mut counts) = (Self::default(), HashMap::<_, usize>::default());
        trace.each_sample(&mut |sample| {
            let has_room = samples.kept.len() < MAX_SAMPLES;
            if has_room || counts.contains_key(&sample.stack) {
                let (count, bytes) = (
                    counts.entry(sample.stack).or_default(),
                    samples.bytes.entry(sample.stack).or_default(),
                );
                (*count, *bytes) = (*count + 1, bytes.saturating_add(sample.bytes));
                samples.kept.extend((has_room && *count <= MAX_OF_ONE_STACK).then_some(sample));
            }
        });
        samples
    }

    /// The addresses of each sampled block. Some may reach a little past its end.
    pub(in crate::survey) fn addresses(&self) -> impl Iterator<Item = Range<u64>> {
        self.kept.iter().map(|it| it.address..it.address.saturating_add(it.sizes().end))
    }

    /// Keeps the samples that have lived through the whole scan, and finds their blocks.
    pub(in crate::survey) fn place<'a>(self, trace: &'a dyn Trace, blocks: &Blocks) -> Placed<'a> {
        let (kept, mut by_stack) = (HashSet::from_iter(self.kept), HashMap::<_, Vec<_>>::default());
        trace.each_sample(&mut |sample| {
            if let Some(block) = kept.contains(&sample).then(|| sample.block(blocks)).flatten() {
                by_stack.entry(sample.stack).or_default().push(block);
            }
        });
        let mut stacks: Vec<_> = by_stack.into_iter().collect();
        stacks.sort_unstable_by_key(|(stack, _)| (Reverse(self.bytes[stack]), *stack));
        Placed { trace, stacks }
    }
}

pub(in crate::survey) struct Placed<'a> {
    trace: &'a dyn Trace,
    /// The sampled blocks of each stack. The stack that holds the most comes first.
    stacks: Vec<(StackHash, Vec<BlockId>)>,
}

impl Placed<'_> {
    /// Gives each of the `groups`, which are the first by their labels, its likeness.
    pub(in crate::survey) fn liken(&self, groups: &mut [Group], blocks: &Blocks) {
        let mut found = vec![(0, Vec::new()); groups.len()];
        for (stack, sampled) in &self.stacks {
            for &block in sampled {
                if let Some((samples, stacks)) = found.get_mut(blocks.label(block) as usize) {
                    *samples += 1;
                    stacks.extend((stacks.last() != Some(stack)).then_some(*stack));
                }
            }
        }
        let hopeful = || {
            let all = found.iter().enumerate();
            all.filter(|(_, (samples, stacks))| {
                *samples >= MIN_SAMPLES && stacks.len() <= MAX_STACKS_OF_GROUP
            })
        };
        let wanted: Vec<StackHash> =
            hopeful().flat_map(|(_, (_, stacks))| stacks).copied().collect();
        let mut calls = self.trace.calls(&wanted).into_iter();
        for (index, (samples, stacks)) in hopeful() {
            let shared = shared_calls(&calls.by_ref().take(stacks.len()).collect::<Vec<_>>());
            groups[index].likeness =
                shared.map(|calls| Likeness { samples: *samples as u64, calls });
        }
    }

    /// The stacks that hold the most, each with what `reach_of` makes of its blocks.
    pub(in crate::survey) fn stacks(
        &self,
        reach_of: impl Fn(&[BlockId]) -> Reach,
    ) -> Vec<SampledStack> {
        let largest = &self.stacks[..self.stacks.len().min(MAX_STACKS)];
        let calls = self.trace.calls(&largest.iter().map(|&(stack, _)| stack).collect::<Vec<_>>());
        let mut stacks: Vec<(Vec<Call>, Vec<BlockId>)> = Vec::new();
        for (calls, (_, blocks)) in calls.into_iter().zip(largest).filter(|(it, _)| !it.is_empty())
        {
            match stacks.iter_mut().find(|(known, _)| *known == calls) {
                Some((_, known)) => known.extend(blocks),
                None => stacks.push((calls, blocks.clone())),
            }
        }
        stacks
            .into_iter()
            .map(|(calls, blocks)| SampledStack { calls, reach: reach_of(&blocks) })
            .collect()
    }
}

/// The innermost calls that all `stacks` share, if those are enough to call them one stack.
fn shared_calls(stacks: &[Vec<Call>]) -> Option<Vec<Call>> {
    let first = stacks.first().filter(|it| !it.is_empty())?;
    let shared_with = |other: &Vec<Call>| {
        first.iter().rev().zip(other.iter().rev()).take_while(|(a, b)| a == b).count()
    };
    let shared = &first[first.len() - stacks.iter().map(shared_with).min()?..];
    let is_one = stacks.iter().all(|stack| stack == first)
        || shared.iter().filter(|call| !call.inlined).count() >= MIN_FUNCTIONS;
    is_one.then(|| shared.to_vec())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A function in brackets is inlined.
    fn shared(stacks: &[&str]) -> Option<String> {
        let call = |name: &str| Call {
            function: name.to_owned(),
            inlined: name.starts_with('['),
            ..Call::default()
        };
        let stacks: Vec<Vec<Call>> =
            stacks.iter().map(|it| it.split_whitespace().map(call).collect()).collect();
        Some(shared_calls(&stacks)?.into_iter().map(|it| it.function).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn stacks_are_alike_only_if_they_share_three_real_functions() {
        assert_eq!(shared(&["main f", "main f"]).unwrap(), "main f");
        assert_eq!(shared(&["main a b c", "run x a b c"]).unwrap(), "a b c");
        assert_eq!(shared(&["main a b c", "main x b c"]), None);
        assert_eq!(shared(&["f a [b] [c]", "g a [b] [c]"]), None);
        assert_eq!(shared(&["main a b c", ""]), None);
    }
}
