//! Chooses the one instruction of a function that becomes a jump.
//!
//! Any instruction has room for one, so this is the first that may be replaced. On a page that BTI guards,
//! an indirect call must land on `bti c` or `paciasp`, and a `b` in place of those would kill the caller.
//! So they stay, and the instruction after them goes.

use std::collections::BTreeSet;

use memtrace_common::arch::a64;

/// Each instruction that signs the link register, with the one that takes the signature off again.
const SIGNINGS: [(u32, u32); 2] = [(0xd503_233f, 0xd503_23bf), (0xd503_237f, 0xd503_23ff)];

/// A function from its entry through the instruction to replace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Prologue {
    pub(crate) entry: u64,
    pub(crate) bytes: Vec<u8>,
    pub(crate) site: u64,
    /// The instruction at the site, if there is a site.
    pub(super) displaced: Option<u32>,
    /// If the link register is signed at the site, these two instructions sign it and undo that.
    pub(super) signing: Option<(u32, u32)>,
}

impl Prologue {
    /// The prologue of a function that stays as it is, since a pointer leads to its stub.
    pub fn untouched(entry: u64) -> Self {
        Self { entry, bytes: Vec::new(), site: entry, displaced: None, signing: None }
    }

    /// No argument has changed by the site, and no jump needs padding.
    pub fn choose(
        code: &[u8],
        entry: u64,
        _arguments: usize,
        jump_targets: &BTreeSet<u64>,
        _pad_near: impl FnMut(u64) -> Option<u64>,
    ) -> Option<Self> {
        let word = |index: usize| Some(u32::from_le_bytes(*code.as_chunks().0.get(index)?));
        let first = word(0)?;
        let signing = SIGNINGS.into_iter().find(|&(sign, _)| sign == first);
        let index = usize::from(signing.is_some() || a64::is_landing_pad(first));
        let (site, displaced) = (entry + 4 * index as u64, word(index)?);
        let is_loop = site != entry && jump_targets.contains(&site);
        (can_move(displaced) && !is_loop).then(|| {
            let bytes = code[..4 * (index + 1)].to_vec();
            Self { entry, bytes, site, displaced: Some(displaced), signing }
        })
    }
}

/// A call would leave a return address in the gate, which no unwinder could go on from. A literal may lie
/// out of the gate's reach.
fn can_move(word: u32) -> bool {
    !a64::is_call(word) && word & 0x3b00_0000 != 0x1800_0000
}

#[cfg(test)]
mod tests {
    use super::*;

    const BTI_C: u32 = 0xd503_245f;
    const PACIASP: u32 = 0xd503_233f;
    const STP: u32 = 0xa9bd_7bfd;

    /// The site, and whether the link register is signed there.
    fn site(words: [u32; 2], jump_targets: &[u64]) -> Option<(u64, bool)> {
        let code = words.map(u32::to_le_bytes).concat();
        let targets = jump_targets.iter().copied().collect();
        Prologue::choose(&code, 0, 1, &targets, |_| None).map(|it| (it.site, it.signing.is_some()))
    }

    #[test]
    fn a_landing_pad_stays_in_place() {
        assert_eq!(site([STP, STP], &[]), Some((0, false)));
        assert_eq!(site([BTI_C, PACIASP], &[]), Some((4, false)));
        assert_eq!(site([PACIASP, STP], &[]), Some((4, true)));
    }

    #[test]
    fn a_call_a_literal_and_the_head_of_a_loop_are_never_moved() {
        assert_eq!(site([0x9400_0004, STP], &[]), None);
        assert_eq!(site([BTI_C, 0x5800_0201], &[]), None);
        assert_eq!(site([BTI_C, STP], &[4]), None);
    }
}
