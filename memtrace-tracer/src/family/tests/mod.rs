//! The family's decisions, without a kernel: for lives that are written out, and for random ones.

mod lives;
mod random;
