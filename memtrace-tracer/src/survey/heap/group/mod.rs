//! Says what is in a heap. The `shapes` and the `types` of the blocks sort them into `groups`, some groups form
//! `structures`, and the `samples` of a trace give them a likeness.

pub(super) mod groups;
pub(super) mod samples;
pub(super) mod shapes;
pub(super) mod structures;
pub(super) mod types;
