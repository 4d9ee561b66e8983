//! Tests that need only the kernel and our own programs. They run on every kernel.

mod allocators;
mod blocked_calls;
mod charges;
mod cpu;
mod fragile;
mod hardened;
mod life;
mod mappings;
mod moving;
mod python;
mod sampling;
mod selectors;
mod stacks;
mod storms;
