//! The pieces that the text formats share: numbered lines, counts, and stacks of addresses.

use crate::Numbered;
use crate::dump::{Dump, Part, Sample};
use crate::figures::{Count, Figures};
use crate::problem::Problem;

use super::maps::Maps;

const MAPS_HEADING: &str = "MAPPED_LIBRARIES:";

/// A line that is not blank, without the space around it.
#[derive(Clone, Copy)]
pub(super) struct Line<'a> {
    number: usize,
    text: &'a str,
}

impl<'a> Line<'a> {
    pub(super) fn all(text: &'a str) -> impl Iterator<Item = Self> {
        let lines = text.lines().zip(1..).map(|(text, number)| Self { number, text: text.trim() });
        lines.filter(|line| !line.text.is_empty())
    }

    pub(super) fn text(self) -> &'a str {
        self.text
    }

    /// The problem that this line is not the `expected` thing.
    pub(super) fn is_not(self, expected: &str) -> Problem {
        let start = &self.text[..self.text.floor_char_boundary(60)];
        Problem::Damaged(format!("line {} should be {expected}, and reads `{start}`", self.number))
    }
}

/// Divides a dump into its stacks and the list of mappings that both allocators write after those.
pub(super) fn split_off_maps(text: &str) -> Result<(&str, &str), Problem> {
    text.split_once(MAPS_HEADING).ok_or(Problem::CutShort(
        "it ends before its list of MAPPED_LIBRARIES, so stacks may be missing",
    ))
}

/// Reads `1: 64 [3: 192]`, which gives the blocks that are held and then all that were allocated.
pub(super) fn counts(text: &str) -> Option<(Count, Count)> {
    let count = |text: &str| {
        let (objects, bytes) = text.split_once(':')?;
        Some(Count { objects: objects.trim().parse().ok()?, bytes: bytes.trim().parse().ok()? })
    };
    let (held, allocated) = text.trim_end().strip_suffix(']')?.split_once('[')?;
    Some((count(held)?, count(allocated)?))
}

pub(super) fn hexadecimal(word: &str) -> Option<u64> {
    u64::from_str_radix(word.trim_prefix("0x"), 16).ok()
}

/// The stacks of a dump, while it is not yet known which file each address lies in.
#[derive(Default)]
pub(super) struct Stacks {
    addresses: Numbered<u64>,
    samples: Vec<Sample>,
}

impl Stacks {
    /// Adds a stack that is written as return addresses, innermost first.
    pub(super) fn add(&mut self, addresses: &str, figures: Figures) -> Option<()> {
        // A return address may belong to the next line or function, and the byte before it never does.
        let sites = addresses.split_ascii_whitespace().map(|word| {
            Some(self.addresses.insert_full(hexadecimal(word)?.saturating_sub(1)).0 as u32)
        });
        let sites = sites.collect::<Option<_>>()?;
        self.samples.push(Sample { sites, figures });
        Some(())
    }

    /// Completes `dump` with these stacks, and with the list of mappings in `maps`.
    pub(super) fn complete(self, mut dump: Dump, maps: &str) -> Dump {
        let maps = Maps::parse(maps);
        dump.sites = self.addresses.into_iter().map(|address| maps.site(address)).collect();
        dump.parts = vec![Part { samples: self.samples, ..Part::default() }];
        dump.stack_end = maps.stack_end();
        // The kernel lists the stack after the program and all its libraries.
        if dump.stack_end.is_none() {
            dump.notices.push(
                "a dump is cut short inside its list of MAPPED_LIBRARIES. Its figures are whole, \
                 but frames in the files that it fails to list have no names. Copy it again"
                    .to_owned(),
            );
        }
        dump.modules = maps.into_modules();
        dump
    }
}
