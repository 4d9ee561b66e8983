//! The ledger, in SQLite. docs/storage.md describes the format.

mod compact;
pub(crate) mod encoding;
mod excerpt;
mod files;
pub(crate) mod grid;
mod ledger;
mod names;
mod numbers;
mod open;
pub(crate) mod pieces;
mod reader;
mod retention;
mod schema;
mod surveys;
mod traces;
mod writer;

pub(crate) use excerpt::Excerpt;
pub use reader::Reader;
pub(crate) use reader::Snapshot;
pub use retention::Retention;
pub use schema::{DEFAULT_DATA_DIR, FILE_NAME, is_store};
pub(crate) use surveys::{Detail, Entry, StoredSubject};
pub(crate) use traces::StoredTrace;
pub use writer::{Purpose, Writer};

#[cfg(test)]
mod tests;
