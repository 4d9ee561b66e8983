//! The ledger, in SQLite. docs/storage.md describes the format.

mod compact;
pub(crate) mod encoding;
mod excerpt;
mod grid;
mod ledger;
mod names;
mod reader;
mod retention;
mod schema;
mod traces;
mod writer;

pub(crate) use grid::Grid;
pub use reader::Reader;
pub(crate) use reader::Snapshot;
pub use retention::Retention;
pub use schema::is_store;
pub(crate) use traces::StoredTrace;
pub use writer::{Purpose, Writer};

/// Where a daemon keeps its history, unless told otherwise.
pub const DEFAULT_DATA_DIR: &str = "/var/lib/memtrace";
/// The store's name inside a data directory.
pub const FILE_NAME: &str = "history.memtrace";

#[cfg(test)]
mod tests;
