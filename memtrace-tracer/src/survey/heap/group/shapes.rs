//! Sorts blocks into variants, by their size and by what their first words are.
//!
//! A block that has a type needs no more. For any other, each word has a class: a number, text, an exact address
//! in a file, a pointer with the size of its target, or something else.

use fixedbitset::FixedBitSet;
use foldhash::HashMap;

use super::types::{TypeId, Types};
use crate::survey::heap::sweep::buffer::HEAD_WORDS;
use crate::survey::heap::sweep::pieces::Piece;
use crate::survey::heap::table::blocks::{BlockId, Blocks};
use crate::survey::heap::terrain::modules::Modules;

/// A block of this size is most likely a buffer, whose data says nothing of where it came from.
const BUFFER_BYTES: u64 = 4096;
/// Once there are this many variants, a new one is known only by its family, and at twice that by its size.
const MAX_VARIANTS: usize = 1 << 15;
const BATCH_BLOCKS: usize = 1024;

/// What the variants that may become one group have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Family {
    Typed(TypeId),
    /// The bits are those of the words that point to blocks of other sizes.
    Pointers(u8),
    /// The blocks are samples of a heap that has no list, and so are in no group.
    Samples,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Variant {
    pub(in crate::survey) size: u64,
    pub(super) family: Family,
    pub(super) is_text: bool,
    /// A hash of the classes of the words.
    classes: u64,
}

#[derive(Clone, Copy)]
enum Class {
    Number,
    Text,
    InFile(u64),
    /// It points into its own block, as a short `std::string` does.
    Inward,
    Pointer {
        size: u64,
    },
    Other,
}

impl Class {
    /// Adds this class to the hash of those before it. A collision would only merge two variants.
    #[inline]
    fn hash_after(self, hash: u64) -> u64 {
        // An address lies above the small numbers, and a size has its top bits set here.
        let code = match self {
            Self::Number => 1,
            Self::Text => 2,
            Self::Inward => 3,
            Self::Other => 4,
            Self::InFile(address) => address,
            Self::Pointer { size } => !size,
        };
        (hash ^ code).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)
    }
}

/// The variant of each block.
#[derive(Default)]
pub(in crate::survey) struct Sorted {
    pub(super) variants: Vec<Variant>,
    pub(super) of_blocks: Vec<u32>,
    /// The blocks that point to one of their own size, or to which such a block points. That pointer is null at
    /// the end of a list and in the leaves of a tree, so it counts as a number, and this set tells them apart.
    pub(super) linked: FixedBitSet,
}

pub(in crate::survey) struct Shapes<'a> {
    blocks: &'a Blocks,
    are_samples: &'a [bool],
    modules: &'a Modules,
    types: Types<'a>,
    sorted: Sorted,
    indices: HashMap<Variant, u32>,
    /// The linked blocks that `sorted` does not have yet.
    linked: Vec<BlockId>,
}

fn is_text(word: u64) -> bool {
    word.to_ne_bytes()[..6].iter().all(|byte| (b' '..=b'~').contains(byte))
}

impl<'a> Shapes<'a> {
    pub(in crate::survey) fn new(
        blocks: &'a Blocks,
        are_samples: &'a [bool],
        modules: &'a Modules,
        types: Types<'a>,
    ) -> Self {
        let sorted =
            Sorted { linked: FixedBitSet::with_capacity(blocks.len()), ..Sorted::default() };
        let (indices, linked) = Default::default();
        Self { blocks, are_samples, modules, types, sorted, indices, linked }
    }

    /// The first piece of each block must come, in order.
    #[inline]
    pub(in crate::survey) fn add(&mut self, piece: &Piece<'_, BlockId>) {
        let (block, size) = (piece.tag, self.blocks.size(piece.tag));
        let words = &piece.words[..piece.words.len().min(HEAD_WORDS)];
        let (mut sizes, mut inward) = ([0; HEAD_WORDS], 0_u8);
        for pointer in piece.pointers {
            let index = (pointer.place - piece.start) as usize / 8;
            match pointer.target {
                _ if index >= HEAD_WORDS => break,
                Some(target) if target == block => inward |= 1 << index,
                Some(target) => {
                    sizes[index] = self.blocks.size(target);
                    if sizes[index] == size {
                        self.linked.extend([block, target]);
                    }
                }
                None => {}
            }
        }
        let plain = |family| Variant { size, family, is_text: false, classes: 0 };
        let variant = match self.types.of(words, &sizes) {
            _ if self.are_samples[self.blocks.label(block) as usize] => plain(Family::Samples),
            Some(id) => plain(Family::Typed(id)),
            // The last word of a block is often padding, which holds whatever was there before.
            None => {
                self.untyped(size, &words[..words.len().min(size as usize / 8 - 1)], &sizes, inward)
            }
        };
        let index = match self.indices.get(&variant) {
            Some(&known) => known,
            None => self.add_variant(variant),
        };
        self.sorted.of_blocks.push(index);
        if self.linked.len() >= BATCH_BLOCKS {
            self.note_linked();
        }
    }

    /// In a tight loop of their own, the misses of the cache overlap.
    fn note_linked(&mut self) {
        self.linked.drain(..).for_each(|block| self.sorted.linked.insert(block as usize));
    }

    #[inline]
    fn untyped(&self, size: u64, words: &[u64], sizes: &[u64], inward: u8) -> Variant {
        let (mut classes, mut pointers) = (0, 0);
        for (index, &word) in words.iter().enumerate() {
            let class = match sizes[index] {
                0 if inward >> index & 1 == 1 => Class::Inward,
                0 if self.modules.at(word).is_some() => Class::InFile(word),
                0 if size >= BUFFER_BYTES || (word as i64).unsigned_abs() >> 32 == 0 => {
                    Class::Number
                }
                0 if is_text(word) => Class::Text,
                0 => Class::Other,
                same if same == size => Class::Number,
                other => Class::Pointer { size: other },
            };
            classes = class.hash_after(classes);
            match class {
                Class::Pointer { .. } => pointers |= 1 << index,
                Class::Text => break,
                Class::Number | Class::InFile(_) | Class::Inward | Class::Other => {}
            }
        }
        let is_text = classes == Class::Text.hash_after(0);
        Variant { size, family: Family::Pointers(pointers), is_text, classes }
    }

    #[cold]
    fn add_variant(&mut self, exact: Variant) -> u32 {
        let variant = match (self.sorted.variants.len() / MAX_VARIANTS, exact.family) {
            (0, _) => exact,
            (1, _) | (_, Family::Samples) => Variant { is_text: false, classes: 0, ..exact },
            (_, Family::Typed(_) | Family::Pointers(_)) => Variant {
                size: exact.size,
                family: Family::Pointers(0),
                is_text: false,
                classes: 0,
            },
        };
        *self.indices.entry(variant).or_insert_with(|| {
            self.sorted.variants.push(variant);
            self.sorted.variants.len() as u32 - 1
        })
    }

    /// Also returns the names of the types.
    pub(in crate::survey) fn finish(mut self) -> (Sorted, Vec<String>) {
        self.note_linked();
        (self.sorted, self.types.into_names())
    }
}
