//! Counts the memory that an answer takes while it is built, so that a daemon can bound it.

use std::sync::Arc;

use crate::Result;

/// What the allocator adds to each block, for its header and for rounding.
pub(crate) const BLOCK_OVERHEAD: usize = 24;

/// Decides how much memory an answer may take. A reader that has no meter has no limit.
pub trait Meter: Send + Sync {
    /// Asks for this many bytes more. An error ends the query, and is passed on to its caller.
    fn take(&self, bytes: usize) -> Result<()>;

    /// Returns bytes that [`Self::take`] has granted.
    fn give_back(&self, bytes: usize);
}

/// Bytes that a meter has granted. Dropping the charge gives them back.
#[derive(Default)]
pub struct Charge {
    meter: Option<Arc<dyn Meter>>,
    bytes: usize,
}

impl Charge {
    /// A charge of no bytes yet.
    pub(crate) fn new(meter: Option<Arc<dyn Meter>>) -> Self {
        Self { meter, bytes: 0 }
    }

    pub fn add(&mut self, bytes: usize) -> Result<()> {
        if let Some(meter) = &self.meter {
            meter.take(bytes)?;
            self.bytes += bytes;
        }
        Ok(())
    }

    /// Takes over another charge of the same meter.
    pub(super) fn absorb(&mut self, mut other: Self) {
        self.bytes += std::mem::take(&mut other.bytes);
    }

    /// Leaves the bytes taken for as long as the meter lives. This is for a part of an answer
    /// that has no place for its charge.
    pub fn keep(mut self) {
        self.bytes = 0;
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if let Some(meter) = &self.meter {
            meter.give_back(self.bytes);
        }
    }
}
