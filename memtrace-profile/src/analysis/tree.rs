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
}

impl Tree {
    /// With `reverse`, the roots are the innermost frames, and the processes are the leaves.
    pub fn new(profile: &Profile, reverse: bool) -> Self {
        let mut labels = Labels::by_function(profile);
        let mut stacks = Vec::new();
        for sample in &profile.samples {
            let process =
                profile.trace_of(sample).map(|trace| trace.name.clone()).unwrap_or_default();
            let root = labels.number(process, CodeKind::Native);
            let mut stack: Vec<_> = std::iter::once(root).chain(labels.of(sample)).collect();
            if reverse {
                stack.reverse();
            }
            stacks.push((stack, sample.value));
        }
        stacks.sort_unstable();
        let (mut tree, mut path) = (Self { labels: labels.all, ..Self::default() }, Vec::new());
        for (stack, value) in stacks {
            let shared =
                path.iter().zip(&stack).take_while(|&(&node, &label)| tree.label[node] == label);
            path.truncate(shared.count());
            for &label in &stack[path.len()..] {
                path.push(tree.label.len());
                tree.label.push(label);
            }
            tree.value.resize(tree.label.len(), 0);
            tree.size.resize(tree.label.len(), 0);
            for &node in &path {
                tree.value[node] = tree.value[node].saturating_add(value);
                tree.size[node] = tree.label.len() - node;
            }
        }
        tree
    }

    /// The nodes in a range that have no parent in it.
    pub(crate) fn tops(&self, nodes: Range<usize>) -> impl Iterator<Item = usize> {
        let after = |&node: &usize| Some(node + self.size.get(node)?);
        std::iter::successors(Some(nodes.start), after).take_while(move |&node| node < nodes.end)
    }
}
