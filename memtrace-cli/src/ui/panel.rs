//! One panel of the page, which may have nothing to show while the others do.

use memtrace_profile::query::Filter;
use memtrace_profile::{Result, Source};
use serde::Serialize;

#[derive(Serialize)]
#[serde(untagged)]
pub(super) enum Panel<T> {
    Filled(T),
    Empty { error: String },
}

impl<T> Panel<T> {
    /// A failure becomes the panel's text, unless `source` has gone away. Then the page must keep what it has.
    pub(super) fn new(content: Result<T>, source: &dyn Source) -> Result<Self> {
        content.map(Self::Filled).or_else(|error| {
            source.status(&Filter::default())?;
            Ok(Self::Empty { error: error.to_string() })
        })
    }
}
