//! Says what is lost, and who holds the rest.
//!
//! The first sweep keeps the `links` between the blocks. The `marking` spreads `marks` through those from the
//! `roots`, and so gives each block one of the `paths` from a holder. The process runs on meanwhile, so the blocks
//! that are left are only candidates. They form `islands`, and one later `pass` after another tries to refute
//! those, until they `settle`.

mod frontier;
mod graph;
mod holders;
pub(super) mod holding;
mod islands;
pub(super) mod links;
mod marking;
mod marks;
mod pass;
pub(super) mod paths;
mod recount;
mod roots;
pub(super) mod settle;
mod tally;
