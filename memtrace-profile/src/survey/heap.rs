//! What a scan has found in the heap of one process: its blocks in groups, and what keeps them.
//!
//! Only sizes, counts, and the names of types and symbols are here. The contents of a heap are secrets.

use serde::{Deserialize, Serialize};

use super::reach::Reach;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Heap {
    /// The allocators whose blocks are listed.
    pub allocators: Vec<String>,
    /// All the blocks in use, also those of the groups that are too small to be listed.
    pub blocks: u64,
    pub bytes: u64,
    /// Largest total first.
    pub groups: Vec<Group>,
    pub structures: Vec<Structure>,
    /// This is `None` unless the scan has followed the pointers.
    pub holding: Option<Holding>,
}

/// Blocks of one size and one shape.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Group {
    /// The bytes that the program can use in each block, which may be a few more than it asked for.
    pub size: u64,
    pub blocks: u64,
    pub bytes: u64,
    /// A C++ class or a Python type.
    pub type_name: Option<String>,
    pub shape: Shape,
    /// The shared library to whose code or constants its blocks point.
    pub library: Option<String>,
    /// The index of the structure that it is a part of.
    pub structure: Option<u32>,
    pub likeness: Option<Likeness>,
    pub reach: Option<Reach>,
}

/// What the first words of a group's blocks are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Shape {
    /// They name a type.
    Object,
    /// Some point to blocks of the same size, or such blocks point here, as in a list or a tree.
    Linked,
    Pointers,
    Text,
    #[default]
    #[serde(other)]
    Data,
}

/// Groups that point to each other, and whose counts match, so that they are parts of one thing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Structure {
    pub count: u64,
    pub bytes: u64,
}

/// The stack that allocates such blocks today. The older blocks of the group may have come from another.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Likeness {
    /// How many of the group's blocks a trace has recorded.
    pub samples: u64,
    /// The innermost calls, which all those blocks share. The outermost of them comes first.
    pub calls: Vec<Call>,
}

/// What came of following the pointers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Holding {
    /// Without a verdict no block counts as lost, and those that have no holder are unknown.
    pub has_verdict: bool,
    pub passes: u32,
    pub reach: Reach,
    /// The largest of the ways from a holder to its blocks. Their bytes add up to the heap's.
    pub paths: Vec<Path>,
    /// The stacks of the process's trace that hold the most.
    pub stacks: Vec<SampledStack>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Path {
    /// The holder, and then the type or the size of each block on the way.
    pub names: Vec<String>,
    pub bytes: u64,
}

/// One stack of a trace, and what keeps the blocks that the trace has recorded for it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SampledStack {
    /// The innermost calls. The outermost of them comes first.
    pub calls: Vec<Call>,
    /// This counts only a sample of the stack's blocks, so only its shares mean anything.
    pub reach: Reach,
}

/// One frame of a stack.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Call {
    pub function: String,
    /// `file:line`, as far as they are known.
    pub source: Option<String>,
    /// Whether the function was inlined into the call before.
    pub inlined: bool,
    /// Whether this is the innermost call in the user's own program.
    pub is_origin: bool,
}

/// How far a scan has come.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Progress {
    /// What it is doing, in words.
    pub step: String,
    /// The share of that step which is done.
    pub share: f64,
}

impl Path {
    /// These names stand in the place of a holder's.
    pub const LOST: &str = "[lost]";
    pub const UNKNOWN: &str = "[unknown]";
    pub const OTHERS: &str = "[other holders]";
}
