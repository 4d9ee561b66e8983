//! Finds the callers of a few functions, without decoding all of a file's code.

use crate::elf::Elf;

/// `b` and `bl` have these five bits below their highest, and then a distance in words.
const BRANCH: u32 = 0b00101;

/// The address and the target of each call or jump whose target `is_wanted`.
pub(crate) fn direct_branches_to(
    elf: &Elf<'_>,
    is_wanted: impl Fn(u64) -> bool,
) -> Vec<(u64, u64)> {
    let branches = elf.text().into_iter().flat_map(|text| {
        let words =
            elf.bytes_from(text.start).as_chunks().0.iter().map(|it| u32::from_le_bytes(*it));
        let branches = text.step_by(4).zip(words).filter(|(_, word)| word >> 26 & 31 == BRANCH);
        branches
            .map(|(site, word)| (site, site.wrapping_add_signed(((word as i32) << 6 >> 4).into())))
    });
    branches.filter(|&(_, target)| is_wanted(target)).collect()
}
