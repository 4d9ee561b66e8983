//! Shares out what the kernel counts for each mapping among the owners of its addresses.

use std::collections::BTreeMap;

use memtrace_profile::survey::{Kind, Part};

use super::claims::{Claims, Owner};
use super::frames::Frames;
use super::pagemap::{PageCount, Pagemap};
use crate::target::{Region, page_bytes};

/// Which of a process's pages count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Measure {
    /// All that are resident.
    Resident,
    /// Its share of the anonymous pages, so that the processes of a cgroup add up. The cgroup counts
    /// files and shared memory by itself.
    Charged,
}

/// The bytes of one owner.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Amount {
    pub(super) resident: u64,
    pub(super) charged: u64,
    swapped: u64,
    huge: u64,
    /// The resident pages of files, which the kernel can read again.
    cached: u64,
}

impl Amount {
    pub(super) fn part(self, kind: Kind, name: &str, measure: Measure) -> Part {
        let (bytes, reclaimable_bytes) = match measure {
            Measure::Resident => (self.resident, self.cached.min(self.resident)),
            Measure::Charged => (self.charged, 0),
        };
        let huge_bytes = self.huge.min(bytes);
        Part {
            swapped_bytes: self.swapped,
            huge_bytes,
            reclaimable_bytes,
            ..Part::new(kind, name, bytes)
        }
    }
}

/// Divides `total` by `weights`, and leaves no remainder. With no weight at all, the last gets everything.
fn divide(total: u64, weights: &[f64]) -> Vec<u64> {
    let (whole, mut so_far, mut given) = (weights.iter().sum::<f64>(), 0.0, 0);
    let share = |(index, weight): (usize, &f64)| {
        so_far += weight;
        let is_last = index + 1 == weights.len();
        let due = if is_last {
            total
        } else {
            ((total as f64 * so_far / whole).round() as u64).min(total)
        };
        due - std::mem::replace(&mut given, due)
    };
    weights.iter().enumerate().map(share).collect()
}

/// Divides `total` among pieces. A page that is mapped only here counts whole, and the others share
/// what is left. That is right for pages shared since a fork, and for the page of zeros, which counts as nothing.
fn by_pages(total: u64, counts: &[PageCount]) -> Vec<u64> {
    let exclusive: u64 = counts.iter().map(|count| count.exclusive).sum();
    let shared: u64 = counts.iter().map(|count| count.shared).sum();
    let left = total.saturating_sub(exclusive * page_bytes()) as f64 / page_bytes() as f64;
    let weight = |count: &PageCount| {
        count.exclusive as f64 + left * count.shared as f64 / shared.max(1) as f64
    };
    divide(total, &counts.iter().map(weight).collect::<Vec<_>>())
}

/// `unclaimed` says whose a region is where nobody has claimed it, and whether a file in memory backs it.
pub(super) fn by_owner(
    claims: &Claims<'_>,
    map: &Pagemap,
    frames: Option<&Frames>,
    mut unclaimed: impl FnMut(&Region) -> (Owner, bool),
) -> BTreeMap<Owner, Amount> {
    let mut amounts: BTreeMap<Owner, Amount> = BTreeMap::new();
    for region in claims.regions().iter().filter(|region| region.has_pages()) {
        let ((default, is_in_memory), mut pieces) =
            (unclaimed(region), claims.pieces(region.range()));
        let mut counts: Vec<PageCount> = match &pieces[..] {
            [_] => vec![PageCount::default()],
            _ => pieces.iter().map(|(range, _)| map.count(range.clone())).collect(),
        };
        // A mapping whose pages could not all be counted is not divided by guesswork.
        if pieces.len() > 1 && map.fuel().is_spent() {
            (pieces, counts) = (vec![(region.range(), None)], vec![PageCount::default()]);
        }
        let (resident, charged) =
            (by_pages(region.resident, &counts), by_pages(region.proportional, &counts));
        let weights: Vec<f64> = resident.iter().map(|&bytes| bytes as f64).collect();
        let cached =
            if is_in_memory { 0 } else { region.resident.saturating_sub(region.anonymous) };
        let (huge, cached) = (divide(region.huge, &weights), divide(cached, &weights));
        let swapped =
            divide(region.swapped, &counts.iter().map(|it| it.swapped as f64).collect::<Vec<_>>());
        for (index, (range, owner)) in pieces.into_iter().enumerate() {
            let frames = frames.filter(|_| charged[index] > 0 && region.is_anonymous());
            let share = frames.map_or(1.0, |frames| frames.own_share(map, range));
            let amount = amounts.entry(owner.unwrap_or(&default).clone()).or_default();
            amount.resident += resident[index];
            amount.charged += (charged[index] as f64 * share) as u64;
            amount.swapped += swapped[index];
            amount.huge += huge[index];
            amount.cached += cached[index];
        }
    }
    amounts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shared_pages_divide_what_the_exclusive_ones_leave() {
        let counts = [(10, 0), (0, 30), (5, 10)].map(|(exclusive, shared)| PageCount {
            exclusive,
            shared,
            swapped: 0,
        });
        let pages = |total| {
            by_pages(total * page_bytes(), &counts)
                .iter()
                .map(|it| it / page_bytes())
                .collect::<Vec<_>>()
        };
        assert_eq!([pages(55), pages(35), pages(15)], [[10, 30, 15], [10, 15, 10], [10, 0, 5]]);
    }
}
