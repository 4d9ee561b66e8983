//! Tests that need only the kernel and our own programs. They run on every kernel.

mod allocators;
mod cpu;
mod life;
mod mappings;
mod sampling;
mod selectors;
mod stacks;
mod storms;
