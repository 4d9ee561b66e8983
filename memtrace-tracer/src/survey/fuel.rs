//! A bound on the work of one survey, since the target controls every pointer that it follows.

use std::cell::Cell;

/// One unit is about one system call, which takes about a microsecond.
pub(super) struct Fuel {
    left: Cell<u64>,
    full: u64,
}

impl Fuel {
    /// Enough for any honest process with this much resident. The dearest of those has a heap of
    /// the smallest blocks, all free and linked in random order, which takes a read for each.
    pub(super) fn for_resident(bytes: u64) -> Self {
        Self::new(500_000 + bytes / 256)
    }

    pub(super) fn new(units: u64) -> Self {
        Self { left: Cell::new(units), full: units }
    }

    /// Returns whether there was enough.
    pub(super) fn spend(&self, units: u64) -> bool {
        self.left.update(|left| left.saturating_sub(units));
        !self.is_spent()
    }

    pub(super) fn is_spent(&self) -> bool {
        self.left.get() == 0
    }

    /// Each step of a survey begins with a full supply, so that a maze in one spoils no other.
    pub(super) fn refill(&self) {
        self.left.set(self.full);
    }
}
