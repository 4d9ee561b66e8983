//! The ways from holders to blocks, as a tree. All blocks of one type under one parent share a node.

use foldhash::HashMap;
use memtrace_binary::bounded_name;
use memtrace_profile::survey::heap::Path;

use crate::survey::heap::MAX_NAME_BYTES;

pub(super) type PathId = u32;
/// Numbers the names of types and sizes.
pub(in crate::survey) type NameId = u32;

/// The blocks past these limits count for the last node on their way.
const MAX_DEPTH: u32 = 10;
const MAX_NODES: usize = 1 << 17;
const MAX_HOLDERS: usize = 1 << 15;

/// The holders that are none.
pub(super) const LOST: PathId = 0;
pub(super) const UNKNOWN: PathId = 1;
const OTHERS: PathId = 2;

#[derive(Clone, Copy)]
struct Node {
    /// A holder is its own parent and its own root, and its name is among those of the holders.
    parent: PathId,
    root: PathId,
    name: NameId,
    depth: u32,
}

pub(super) struct Paths {
    nodes: Vec<Node>,
    steps: HashMap<(PathId, NameId), PathId>,
    holders: HashMap<String, PathId>,
    holder_names: Vec<String>,
}

impl Paths {
    pub(in crate::survey) fn new() -> Self {
        let (nodes, steps, holders, holder_names) = Default::default();
        let mut paths = Self { nodes, steps, holders, holder_names };
        [Path::LOST, Path::UNKNOWN, Path::OTHERS].into_iter().for_each(|it| _ = paths.holder(it));
        // A variable that has one of those names is still a holder of its own.
        paths.holders.clear();
        paths
    }

    pub(in crate::survey) fn holder(&mut self, name: &str) -> PathId {
        let name = bounded_name(name, MAX_NAME_BYTES);
        if let Some(&known) = self.holders.get(&*name) {
            return known;
        }
        if self.holder_names.len() >= MAX_HOLDERS {
            return OTHERS;
        }
        let (id, index) = (self.nodes.len() as PathId, self.holder_names.len() as NameId);
        self.nodes.push(Node { parent: id, root: id, name: index, depth: 0 });
        self.holder_names.push(name.to_string());
        self.holders.insert(name.into_owned(), id);
        id
    }

    /// The path of a block that is reached from one on the path `from`.
    #[inline]
    pub(in crate::survey) fn step(&mut self, from: PathId, name: NameId) -> PathId {
        match self.steps.get(&(from, name)) {
            Some(&known) => known,
            None => self.new_step(from, name),
        }
    }

    /// A type that is on the path already leads back there, so a list or a tree is one node however long it is.
    fn new_step(&mut self, from: PathId, name: NameId) -> PathId {
        let Node { root, depth, .. } = self.nodes[from as usize];
        let earlier = self.ancestors(from).find(|&it| self.nodes[it as usize].name == name);
        if self.steps.len() >= MAX_NODES {
            return earlier.unwrap_or(from);
        }
        let step = earlier.or((depth >= MAX_DEPTH).then_some(from)).unwrap_or_else(|| {
            self.nodes.push(Node { parent: from, root, name, depth: depth + 1 });
            self.nodes.len() as PathId - 1
        });
        *self.steps.entry((from, name)).or_insert(step)
    }

    /// The nodes from `path` up to its holder, without that.
    fn ancestors(&self, path: PathId) -> impl Iterator<Item = PathId> {
        let chain = std::iter::successors(Some(path), |&it| Some(self.nodes[it as usize].parent));
        chain.take(self.nodes[path as usize].depth as usize)
    }

    #[inline]
    pub(in crate::survey) fn root(&self, path: PathId) -> PathId {
        self.nodes[path as usize].root
    }

    pub(super) fn holder_name(&self, path: PathId) -> &str {
        &self.holder_names[self.nodes[self.root(path) as usize].name as usize]
    }

    /// The names of the blocks on the way, from the holder's side on.
    pub(super) fn spell(&self, path: PathId, names: &[String]) -> Vec<String> {
        let spell = |it: PathId| names[self.nodes[it as usize].name as usize].clone();
        let mut spelled: Vec<String> = self.ancestors(path).map(spell).collect();
        spelled.reverse();
        spelled
    }
}
