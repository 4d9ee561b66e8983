//! The commands that ask a question and write the answer.

mod explain;
mod export;
mod footer;
mod heap;
mod leaks;
mod output;
mod pictures;
mod status;
mod tables;

pub(crate) use self::explain::Explain;
pub(crate) use self::export::Export;
pub(crate) use self::heap::Heap;
pub(crate) use self::leaks::Leaks;
pub(crate) use self::pictures::{Flame, Graph};
pub(crate) use self::status::Status;
pub(crate) use self::tables::{Diff, Top};

/// Keeps what a report was made from until the process exits. Freeing the stacks and the names of a
/// large profile one by one would only delay that.
fn leave_to_exit<T>(data: T) -> &'static T {
    Box::leak(Box::new(data))
}
