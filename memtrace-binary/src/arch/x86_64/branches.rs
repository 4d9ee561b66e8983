//! Finds the callers of a few functions, without decoding all of a file's code.

use crate::elf::Elf;

const CALL: u8 = 0xe8;
const JUMP: u8 = 0xe9;
const LENGTH: u64 = 5;

/// The address and the target of each call or long jump whose target `is_wanted`. Other bytes that look
/// like one would have to match a wanted address in all 32 bits.
pub(crate) fn direct_branches_to(
    elf: &Elf<'_>,
    is_wanted: impl Fn(u64) -> bool,
) -> Vec<(u64, u64)> {
    let branches = elf.text().into_iter().flat_map(|text| {
        let code = elf.bytes_from(text.start);
        let code = &code[..code.len().min((text.end - text.start) as usize)];
        memchr::memchr2_iter(CALL, JUMP, code).filter_map(move |index| {
            let (site, distance) = (text.start + index as u64, code[index + 1..].first_chunk()?);
            Some((site, (site + LENGTH).wrapping_add_signed(i32::from_le_bytes(*distance).into())))
        })
    });
    branches.filter(|&(_, target)| is_wanted(target)).collect()
}
