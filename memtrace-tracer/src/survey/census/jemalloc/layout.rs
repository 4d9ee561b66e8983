//! What differs between builds of jemalloc 5: where a record keeps its fields, and the sizes of the classes.

use super::extent::{Extent, State};

/// This many slabs are enough to choose a layout, of which nine in ten must agree with it.
const JURY: usize = 256;
const ACTIVE: u64 = 0;

pub(super) struct Layout {
    /// The first bit and the width of the state. The class and the number of free blocks follow it.
    state: (u32, u32),
    classes: Vec<u64>,
}

/// There are four classes to each doubling, but no two are closer than the `quantum`.
fn classes(quantum: u64) -> Vec<u64> {
    let next = |&size: &u64| {
        let step = ((1 << size.ilog2()) / 4).max(quantum.min(size));
        Some(size + step).filter(|&next| next < 1 << 56)
    };
    std::iter::successors(Some(8), next).collect()
}

impl Layout {
    /// The layout under which the slabs make sense, if there is one.
    pub(super) fn choose(extents: impl Iterator<Item = Extent>) -> Option<Self> {
        // The state is as in 5.3, or as in 5.2. Redis builds jemalloc with a quantum of 8.
        let layouts = [(17, 3), (16, 2)]
            .into_iter()
            .flat_map(|state| [16, 8].map(|quantum| Self { state, classes: classes(quantum) }));
        // Each layout has the number of slabs that agree with it, and of those that do not.
        let mut votes: Vec<(Self, usize, usize)> = layouts.map(|layout| (layout, 0, 0)).collect();
        for slab in extents.filter(Extent::is_slab) {
            for (layout, ayes, noes) in &mut votes {
                match layout.state(&slab) {
                    Some(State::Slab { .. }) => *ayes += 1,
                    Some(State::Large { .. } | State::Unpurged | State::Retained) => {}
                    None => *noes += 1,
                }
            }
            // Small classes are often alike under both quanta, so the vote goes on while there is a tie.
            if votes.iter().filter(|&&(_, ayes, noes)| ayes >= JURY && noes <= ayes / 100).count()
                == 1
            {
                break;
            }
        }
        let (best, ayes, noes) = votes.into_iter().rev().max_by_key(|&(_, ayes, _)| ayes)?;
        (ayes > 9 * noes).then_some(best)
    }

    /// `None` if the record contradicts itself, as it may while it is being changed.
    pub(super) fn state(&self, extent: &Extent) -> Option<State> {
        let (first, width) = self.state;
        match extent.field(first, width) {
            ACTIVE => {}
            1 | 2 => return Some(State::Unpurged),
            3 => return Some(State::Retained),
            _ => return None,
        }
        let (index, size) = (extent.field(first + width, 8), extent.size());
        let &class = self.classes.get(index as usize).filter(|_| index == extent.class_index())?;
        if !extent.is_slab() {
            // A large block has a page of padding. From 5.3.1 on it is not rounded up to its class.
            return Some(State::Large {
                usable: if size >= class { class } else { size - extent.page_bytes() },
            });
        }
        // The field can count the blocks of 8 bytes in a page.
        let page_bits = extent.page_bytes().ilog2();
        let free = extent.field(first + width + 8, page_bits - 2);
        // A slab is the least number of pages that its blocks fill without a remainder.
        let least = class << page_bits.saturating_sub(class.trailing_zeros());
        (size == least && free <= size / class).then_some(State::Slab { class, free })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_classes_are_those_of_jemallocs_manual() {
        assert_eq!(
            classes(16)[..14],
            [8, 16, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320]
        );
        assert_eq!(classes(8)[..10], [8, 16, 24, 32, 40, 48, 56, 64, 80, 96]);
    }
}
