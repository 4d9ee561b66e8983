//! The table of a heap's blocks, and how it is built.

pub(super) mod blocks;
pub(super) mod huge;
pub(super) mod roll;
