//! The few arm64 instructions that several crates must recognize. This module is built for every processor,
//! since a heap dump may come from another machine.

/// A direct call is `bl`, and an indirect one is `blr`, with or without authentication.
pub fn is_call(word: u32) -> bool {
    word >> 26 == 0b10_0101 || word & 0xfeff_f000 == 0xd63f_0000
}

/// Whether this is `bti`, for any kind of branch.
pub fn is_landing_pad(word: u32) -> bool {
    word & !0xc0 == 0xd503_241f
}
