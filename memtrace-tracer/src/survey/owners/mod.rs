//! The owners of anonymous memory other than allocators. Each is told by evidence of its own.

pub(super) mod go;
pub(super) mod hotspot;
pub(super) mod postgres;
pub(super) mod python;
pub(super) mod stacks;
