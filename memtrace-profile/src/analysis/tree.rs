//! Stacks merged into a tree, as columns that a browser can draw from without building objects.

use std::ops::Range;

use serde::Serialize;

use super::labels::Labels;
use crate::profile::Profile;
use crate::record::CodeKind;

/// Each node is followed by its descendants. The roots are the processes.
#[derive(Default, Serialize)]
pub struct Tree {
    pub labels: Vec<(String, CodeKind)>,
    pub label: Vec<usize>,
    pub value: Vec<u64>,
    /// How many nodes a node and its descendants are.
    pub size: Vec<usize>,
    /// For each node, the largest of the profile's samples that pass through it.
    #[serde(skip)]
    largest: Vec<usize>,
}

impl Tree {
    /// With `reverse`, the roots are the innermost frames, and the processes are the leaves.
    pub fn new(profile: &Profile, reverse: bool) -> Self {
        let mut labels = Labels::by_function(profile);
        let mut stacks = Vec::new();
        for (index, sample) in profile.samples.iter().enumerate() {
            let process =
                profile.trace_of(sample).map(|trace| trace.name.clone()).unwrap_or_default();
            let root = labels.number(process, CodeKind::Native);
            let mut stack: Vec<_> = std::iter::once(root).chain(labels.of(sample)).collect();
            if reverse {
                stack.reverse();
            }
            stacks.push((stack, index));
        }
        stacks.sort_unstable();
        let (mut tree, mut path) = (Self { labels: labels.all, ..Self::default() }, Vec::new());
        for (stack, index) in stacks {
            let value = profile.samples[index].value;
            let shared =
                path.iter().zip(&stack).take_while(|&(&node, &label)| tree.label[node] == label);
            path.truncate(shared.count());
            for &label in &stack[path.len()..] {
                path.push(tree.label.len());
                tree.label.push(label);
            }
            tree.value.resize(tree.label.len(), 0);
            tree.size.resize(tree.label.len(), 0);
            tree.largest.resize(tree.label.len(), index);
            for &node in &path {
                // A profile has its largest samples first.
                tree.largest[node] = tree.largest[node].min(index);
                tree.value[node] = tree.value[node].saturating_add(value);
                tree.size[node] = tree.label.len() - node;
            }
        }
        tree
    }

    /// For each node of a tree that is not reversed, the frame of `profile` that it has in its largest stack.
    /// A node stands for all lines of its function, and this gives the one that matters most.
    pub fn frames(&self, profile: &Profile) -> Vec<Option<u32>> {
        let mut ends: Vec<usize> = Vec::new();
        let frame = |node: usize| {
            ends.truncate(ends.partition_point(|&end| end > node));
            ends.push(node + self.size[node]);
            let sample = &profile.samples[self.largest[node]];
            // The process comes before the first frame, and so does the mark of a truncated stack.
            let depth = ends.len().checked_sub(2 + usize::from(sample.cut.is_some()))?;
            sample.frames.get(depth).copied()
        };
        (0..self.size.len()).map(frame).collect()
    }

    pub(crate) fn children(&self, node: usize) -> impl Iterator<Item = usize> {
        self.tops(node + 1..node + self.size[node])
    }

    /// The nodes in a range that have no parent in it.
    pub(crate) fn tops(&self, nodes: Range<usize>) -> impl Iterator<Item = usize> {
        let after = |&node: &usize| Some(node + self.size.get(node)?);
        std::iter::successors(Some(nodes.start), after).take_while(move |&node| node < nodes.end)
    }
}
