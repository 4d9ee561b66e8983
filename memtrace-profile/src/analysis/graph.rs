//! The call graph, weighted, and pruned to what can be read.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use super::labels::Labels;
use super::top::{self, By, Row};
use crate::profile::Profile;

/// As in pprof: shares of the total under which a function, or a call, is left out.
const MIN_NODE_SHARE: f64 = 0.005;
const MIN_EDGE_SHARE: f64 = 0.001;
/// Beside its heaviest, a function shows only the callers that bring this much of it.
const MIN_CALLER_SHARE: f64 = 0.2;

pub struct Graph {
    pub nodes: Vec<Row>,
    /// Heaviest first.
    pub edges: Vec<Edge>,
    pub pruned_nodes: usize,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Edge {
    pub caller: usize,
    pub callee: usize,
    pub value: u64,
    /// False if some of it goes through functions that were pruned.
    pub is_direct: bool,
}

impl Graph {
    pub fn new(profile: &Profile, max_nodes: usize) -> Self {
        let share = |value: u64, total: u64| value as f64 / total as f64;
        let total = profile.total();
        let mut nodes = top::rows(profile, By::Function, true);
        let count = nodes.len();
        nodes.retain(|node| share(node.cumulative, total) >= MIN_NODE_SHARE);
        // A long chain of callers must not crowd out the functions that allocate.
        nodes.sort_by_key(|node| Reverse(u128::from(node.cumulative) + 10 * u128::from(node.flat)));
        nodes.truncate(max_nodes);

        let labels = Labels::by_function(profile);
        let node_of: HashMap<usize, usize> = nodes
            .iter()
            .enumerate()
            .filter_map(|(index, node)| Some((labels.find(&node.name)?, index)))
            .collect();
        let mut edges: BTreeMap<(usize, usize), (u64, bool)> = BTreeMap::new();
        for sample in &profile.samples {
            let kept = labels
                .of(sample)
                .enumerate()
                .filter_map(|(depth, label)| Some((depth, *node_of.get(&label)?)));
            let kept: Vec<_> = kept.collect();
            // Recursion counts a call once.
            let calls = kept
                .array_windows()
                .map(|[outer, inner]| ((outer.1, inner.1), inner.0 == outer.0 + 1));
            for (call, is_direct) in
                calls.filter(|(call, _)| call.0 != call.1).collect::<BTreeMap<_, _>>()
            {
                let edge = edges.entry(call).or_insert((0, true));
                *edge = (edge.0 + sample.value, edge.1 && is_direct);
            }
        }
        let edges = edges.into_iter().map(|((caller, callee), (value, is_direct))| Edge {
            caller,
            callee,
            value,
            is_direct,
        });
        let mut edges: Vec<Edge> =
            edges.filter(|edge| share(edge.value, total) >= MIN_EDGE_SHARE).collect();
        edges.sort_by_key(|edge| Reverse(edge.value));
        let mut has_caller = vec![false; nodes.len()];
        edges.retain(|edge| {
            !std::mem::replace(&mut has_caller[edge.callee], true)
                || share(edge.value, nodes[edge.callee].cumulative) >= MIN_CALLER_SHARE
        });
        Self { pruned_nodes: count - nodes.len(), nodes, edges }
    }
}
