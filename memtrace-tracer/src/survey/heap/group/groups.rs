//! Makes groups of the variants, and labels each block with its group.
//!
//! Variants of one family often come from one place in the code, and differ only by chance, such as by the
//! lengths of their strings. So a variant is a group of its own only if it stands out in its family.

use std::cmp::Reverse;

use foldhash::HashMap;
use memtrace_profile::survey::heap::{Group, Shape};

use super::shapes::{Family, Sorted};
use crate::survey::heap::reach::paths::NameId;
use crate::survey::heap::table::blocks::{Blocks, Label};

/// A variant stands out if it has a hundredth of its family's blocks. If more than this many have, it needs a tenth.
const MAX_CLEAR_VARIANTS: usize = 16;
/// So many blocks are too few to give a group a likeness that its other blocks do not deserve.
const MAX_STRAYS: u64 = 2;

pub(in crate::survey) struct Groups {
    /// These are in the order of their labels, largest total first. Those of samples come last.
    all: Vec<Group>,
    /// How many are no samples.
    listed: usize,
}

/// The blocks of one variant that are linked, or those that are not.
struct Share {
    key: (u64, Family, bool),
    blocks: u64,
    is_text: bool,
    place: usize,
}

impl Groups {
    pub(in crate::survey) fn form(
        sorted: Sorted,
        type_names: &[String],
        blocks: &mut Blocks,
    ) -> Self {
        let Sorted { variants, of_blocks, linked } = sorted;
        let places = of_blocks.iter().enumerate().map(|(block, &variant)| {
            let may_link = matches!(variants[variant as usize].family, Family::Pointers(_));
            2 * variant as usize + usize::from(may_link && linked[block])
        });
        let mut counts = vec![0; 2 * variants.len()];
        places.clone().for_each(|place| counts[place] += 1);
        let shares = counts.into_iter().enumerate().filter(|&(_, blocks)| blocks > 0).map(
            |(place, blocks)| {
                let variant = variants[place / 2];
                Share {
                    key: (variant.size, variant.family, place % 2 == 1),
                    blocks,
                    is_text: variant.is_text,
                    place,
                }
            },
        );
        let mut shares: Vec<Share> = shares.collect();
        shares.sort_by_key(|share| (share.key, Reverse(share.blocks)));

        let mut sets: Vec<&[Share]> =
            shares.chunk_by(|a, b| a.key == b.key).flat_map(divide).collect();
        let is_sample = |set: &[Share]| set[0].key.1 == Family::Samples;
        sets.sort_by_cached_key(|set| (is_sample(set), Reverse(count(set) * set[0].key.0)));
        let mut labels = vec![0; 2 * variants.len()];
        for (label, set) in (0..).zip(&sets) {
            set.iter().for_each(|share| labels[share.place] = label);
        }
        let all: Vec<Group> = sets.iter().map(|set| group(set, type_names)).collect();
        blocks.relabel(all.iter().map(|it| it.size).collect(), places.map(|place| labels[place]));
        Self { all, listed: sets.partition_point(|set| !is_sample(set)) }
    }

    pub(in crate::survey) fn listed(&self) -> &[Group] {
        &self.all[..self.listed]
    }

    /// For each label, whether its blocks are samples.
    pub(in crate::survey) fn are_samples(&self) -> Vec<bool> {
        (0..self.all.len()).map(|label| label >= self.listed).collect()
    }

    /// What blocks are called on a path, and for each label its index among those names.
    pub(in crate::survey) fn names(&self) -> (Vec<String>, Vec<NameId>) {
        let (mut names, mut ids) = (Vec::new(), HashMap::default());
        let mut id_of = |group: &Group| {
            let name = group.type_name.clone().unwrap_or_else(|| format!("{} B", group.size));
            *ids.entry(name).or_insert_with_key(|name| {
                names.push(name.clone());
                names.len() as Label - 1
            })
        };
        let of_labels = self.all.iter().map(&mut id_of).collect();
        (names, of_labels)
    }
}

fn count(shares: &[Share]) -> u64 {
    shares.iter().map(|share| share.blocks).sum()
}

/// Divides a family, whose largest variants come first, into those that stand out and the rest.
fn divide(family: &[Share]) -> impl Iterator<Item = &[Share]> {
    let total = count(family);
    let with_at_least = |part: u64| family.partition_point(|share| share.blocks * part >= total);
    let clear = Some(with_at_least(100)).filter(|&it| it <= MAX_CLEAR_VARIANTS);
    let own = clear.unwrap_or(with_at_least(10));
    // A stray block or two, such as the first of a list, would spoil a round count.
    let has_strays = own > 0 && count(&family[own..]) <= MAX_STRAYS;
    let (own, rest) = family.split_at(own - usize::from(has_strays));
    own.chunks(1).chain(Some(rest).filter(|rest| !rest.is_empty()))
}

fn group(set: &[Share], type_names: &[String]) -> Group {
    let ((size, family, is_linked), blocks) = (set[0].key, count(set));
    let (shape, type_name) = match family {
        Family::Typed(id) => (Shape::Object, Some(type_names[id as usize].clone())),
        Family::Pointers(_) if is_linked => (Shape::Linked, None),
        Family::Pointers(1..) => (Shape::Pointers, None),
        Family::Pointers(0) if set.iter().all(|share| share.is_text) => (Shape::Text, None),
        Family::Pointers(0) | Family::Samples => (Shape::Data, None),
    };
    Group { size, blocks, bytes: size * blocks, type_name, shape, ..Group::default() }
}
