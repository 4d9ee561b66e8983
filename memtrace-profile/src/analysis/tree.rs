//! Stacks merged into a tree, as columns that a browser can draw from without building objects.

use std::ops::Range;

use serde::Serialize;

use super::labels::Labels;
use crate::profile::{Profile, Sample};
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
        let tree = Self::grow(profile, &mut labels, reverse, 0);
        Self { labels: labels.into_all().collect(), ..tree }
    }

    /// Like [`Self::new`], without the nodes whose value is less than `least`, and without the labels
    /// that only those have. The roots all stay.
    pub(crate) fn pruned(profile: &Profile, reverse: bool, least: u64) -> Self {
        let mut labels = Labels::by_function(profile);
        let tree = Self::grow(profile, &mut labels, reverse, least);
        let copy = |&label: &usize| (labels.text(label).to_owned(), labels.kind(label));
        let labels = Vec::from_iter(tree.label.iter().map(copy));
        Self { label: (0..labels.len()).collect(), labels, ..tree }
    }

    /// Makes all but the `labels` of a tree. It grows from its roots, by dividing the stacks of each
    /// node among its children, so no time is spent below a node that is pruned.
    fn grow<'a>(profile: &'a Profile, labels: &mut Labels<'a>, reverse: bool, least: u64) -> Self {
        let stacks = profile.samples.iter().enumerate().map(|(index, sample)| {
            let name = profile.trace_of(sample).map_or("", |trace| &trace.name);
            Stack::new(index, sample, labels.number(name.into(), CodeKind::Native))
        });
        let mut stacks = Vec::from_iter(stacks);
        let divide = |stacks: &mut [Stack<'_>], depth| {
            stacks.iter_mut().for_each(|stack| stack.descend(depth, reverse, labels));
            stacks.sort_unstable_by_key(|stack| stack.label);
        };
        divide(&mut stacks, 0);
        let mut tree = Self::default();
        // The nodes from above the roots down to the present one, each with the stacks of the children
        // that it has yet to get.
        let mut path = vec![(None::<usize>, &mut stacks[..])];
        while let Some((parent, rest)) = path.last_mut() {
            let Some(own) = split_first_child(rest) else {
                if let Some(parent) = *parent {
                    tree.size[parent] = tree.size.len() - parent;
                }
                path.pop();
                continue;
            };
            let value = own.iter().map(|stack| stack.value).fold(0, u64::saturating_add);
            if let Some(label) = own[0].label.filter(|_| value >= least || parent.is_none()) {
                // A profile has its largest samples first.
                tree.largest.extend(own.iter().map(|stack| stack.sample as usize).min());
                tree.label.push(label as usize);
                tree.value.push(value);
                tree.size.push(1);
                divide(own, path.len());
                path.push((Some(tree.size.len() - 1), own));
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

/// A sample on its way down the tree. It has a copy of what that takes, since the samples of one node
/// lie all over the profile.
struct Stack<'a> {
    /// The label at the depth that the stack has reached, or `None` if it ends before that.
    label: Option<u32>,
    process: u32,
    sample: u32,
    is_cut: bool,
    frames: &'a [u32],
    value: u64,
}

impl<'a> Stack<'a> {
    fn new(index: usize, sample: &'a Sample, process: usize) -> Self {
        let Sample { ref frames, cut, value, .. } = *sample;
        let (process, sample) = (process as u32, index as u32);
        Self { label: None, process, sample, is_cut: cut.is_some(), frames, value }
    }

    fn descend(&mut self, depth: usize, reverse: bool, labels: &Labels<'_>) {
        // The process comes before the first frame, and so does the mark of a truncated stack.
        let first = 1 + usize::from(self.is_cut);
        let last = first + self.frames.len() - 1;
        let place =
            last.checked_sub(depth).map(|from_last| if reverse { from_last } else { depth });
        self.label = place.and_then(|place| match place {
            0 => Some(self.process),
            _ if place < first => Some(Labels::TRUNCATED as u32),
            _ => labels.of_frame(self.frames[place - first]),
        });
    }
}

/// Takes the stacks that have the first one's label off the front of `stacks`.
fn split_first_child<'a, 'b>(stacks: &mut &'a mut [Stack<'b>]) -> Option<&'a mut [Stack<'b>]> {
    let count = stacks.chunk_by(|a, b| a.label == b.label).next()?.len();
    stacks.split_off_mut(..count)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::Frame;
    use crate::record::Cut;
    use crate::trace::Trace;

    /// The frames 1 and 3 are two lines of one function.
    fn profile() -> Profile {
        let frame = |name: &str| Frame { function: Some(name.to_owned()), ..Frame::default() };
        let sample = |frames: &[u32], value, cut| Sample {
            frames: frames.to_vec(),
            value,
            cut,
            ..Sample::default()
        };
        Profile {
            traces: vec![Trace { name: "app".to_owned(), ..Trace::default() }],
            frames: ["main", "load", "grow", "load"].map(frame).into(),
            samples: vec![
                sample(&[0, 3, 2], 8, None),
                sample(&[0, 1], 4, None),
                sample(&[2], 2, Some(Cut::TooDeep)),
                sample(&[0, 2], 1, None),
            ],
            ..Profile::default()
        }
    }

    /// Each node as its name and value, with its children in brackets.
    fn outline(tree: &Tree, nodes: Range<usize>) -> String {
        let describe = |node: usize| {
            let children = outline(tree, node + 1..node + tree.size[node]);
            format!("{} {} ({children})", tree.labels[tree.label[node]].0, tree.value[node])
        };
        Vec::from_iter(tree.tops(nodes).map(describe)).join(", ").replace(" ()", "")
    }

    fn whole(tree: &Tree) -> String {
        outline(tree, 0..tree.size.len())
    }

    #[test]
    fn stacks_merge_by_function_and_a_node_has_the_line_of_its_largest() {
        let (profile, tree) = (profile(), Tree::new(&profile(), false));
        assert_eq!(
            whole(&tree),
            "app 15 ([truncated] 2 (grow 2), main 13 (load 12 (grow 8), grow 1))"
        );
        assert_eq!(
            tree.frames(&profile),
            [None, None, Some(2), Some(0), Some(3), Some(2), Some(2)]
        );
    }

    #[test]
    fn a_reversed_tree_ends_in_the_process() {
        assert_eq!(
            whole(&Tree::new(&profile(), true)),
            "load 4 (main 4 (app 4)), \
             grow 11 ([truncated] 2 (app 2), main 1 (app 1), load 8 (main 8 (app 8)))"
        );
    }

    #[test]
    fn pruning_keeps_the_roots_and_the_values_of_the_nodes_that_stay() {
        assert_eq!(whole(&Tree::pruned(&profile(), false, 12)), "app 15 (main 13 (load 12))");
        assert_eq!(whole(&Tree::pruned(&profile(), true, 9)), "load 4, grow 11");
    }
}
