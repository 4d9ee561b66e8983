//! Checks the model of an address space against `/proc`, since not every call that is missed is counted.
//!
//! `/proc` also shows calls whose reports are still on their way. So a difference is only a doubt at
//! first. It is a loss if, a while later, no report has touched those addresses.

use std::ops::Range;
use std::time::{Duration, Instant};

use memtrace_common::address::Address;

use super::{Region, region_of};
use crate::model::{Mapping, RangeMap};

/// A process whose memory changes is audited this often.
const PERIOD: Duration = Duration::from_secs(10);
/// A call that `/proc` has shown is given this long to return.
const GRACE: Duration = Duration::from_secs(2);

pub(super) struct Audit {
    /// Each range comes with what `/proc` showed there, which is `None` where nothing was mapped.
    doubts: RangeMap<Option<Region>>,
    at: Instant,
    resident_bytes: u64,
    has_seen_calls: bool,
    /// Whether the kernel may have skipped a call since the last audit.
    suspects_skips: bool,
    /// Whether calls have been lost or passed over, so that the model is known to lack some memory.
    has_holes: bool,
}

impl Audit {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            doubts: RangeMap::default(),
            at: now,
            resident_bytes: 0,
            has_seen_calls: false,
            suspects_skips: false,
            has_holes: false,
        }
    }

    /// A report has come that accounts for whatever `/proc` showed in this range.
    pub(super) fn touch(&mut self, range: Range<Address>) {
        self.has_seen_calls = true;
        self.doubts.take(range);
    }

    /// The model has been set right in another way, after calls that are known to be missing.
    pub(super) fn on_reconciled(&mut self, now: Instant) {
        *self = Self { has_holes: true, ..Self::new(now) };
    }

    pub(super) fn is_due(
        &mut self,
        may_have_skipped: bool,
        resident_bytes: u64,
        now: Instant,
    ) -> bool {
        self.suspects_skips |= may_have_skipped;
        let has_changed = self.has_seen_calls || resident_bytes != self.resident_bytes;
        let is_due = self.suspects_skips || has_changed && now > self.at + PERIOD;
        if !is_due || self.doubts.len() > 0 {
            return false;
        }
        (self.resident_bytes, self.has_seen_calls) = (resident_bytes, false);
        true
    }

    /// Notes where the `mappings` that `/proc` has just shown differ from the model.
    pub(super) fn compare(&mut self, model: &RangeMap<Region>, mappings: &[Mapping], now: Instant) {
        let (mut gone, mut unseen) = (RangeMap::default(), RangeMap::default());
        // The kernel itself grows some anonymous mappings, so those count only after a skip.
        if std::mem::take(&mut self.suspects_skips) && !self.has_holes {
            let is_plain = |it: &&Mapping| it.is_accessible && it.path.as_os_str().is_empty();
            mappings.iter().filter(is_plain).for_each(|it| _ = unseen.insert(it.range.clone(), ()));
        }
        for (range, region) in model.iter() {
            if matches!(region, Region::Anonymous(_) | Region::Exempt) {
                unseen.take(range.clone());
            }
            if matches!(region, Region::Anonymous(Some(_))) {
                gone.insert(range, None);
            }
        }
        for mapping in mappings {
            for (range, _) in
                gone.take(mapping.range.clone()).into_iter().filter(|_| !mapping.is_accessible)
            {
                gone.insert(range, Some(region_of(mapping)));
            }
        }
        unseen.iter().for_each(|(range, ())| _ = gone.insert(range, Some(Region::Anonymous(None))));
        (self.doubts, self.at) = (gone, now);
    }

    /// The differences that no report has accounted for, given that all from before `reported` have come.
    /// With `None`, no more will.
    pub(super) fn take_losses(
        &mut self,
        reported: Option<Instant>,
    ) -> Vec<(Range<Address>, Option<Region>)> {
        if reported.is_none_or(|reported| reported > self.at + GRACE) {
            self.doubts.take(Address::EVERYWHERE)
        } else {
            Vec::new()
        }
    }
}
