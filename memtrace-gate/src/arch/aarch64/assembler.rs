//! Encodes the few instructions of a stub that hold an address or name an argument. The rest of a stub is
//! copied from `fast_paths.s`.

/// A general register, by its number.
#[derive(Clone, Copy)]
pub(super) struct X(pub(super) usize);

#[derive(Clone, Copy)]
pub(super) enum Condition {
    NotEqual = 1,
    HigherOrSame = 2,
    Negative = 4,
    LowerOrSame = 9,
}

/// Code that is to lie at a known address. A method returns `None` if its target is out of reach.
pub(super) struct Assembler {
    start: u64,
    code: Vec<u8>,
}

/// The `bits` lowest bits of `value`, if they hold it as a signed number.
fn narrow(value: i64, bits: u32) -> Option<u32> {
    matches!(value >> (bits - 1), -1 | 0).then_some(value as u32 & ((1 << bits) - 1))
}

/// The signed number in the `bits` lowest bits of `field`.
fn widen(field: u32, bits: u32) -> i64 {
    ((field << (32 - bits)) as i32 >> (32 - bits)).into()
}

impl Assembler {
    pub(super) fn at(start: u64) -> Self {
        Self { start, code: Vec::new() }
    }

    /// The address of the next instruction.
    pub(super) fn here(&self) -> u64 {
        self.start + self.code.len() as u64
    }

    pub(super) fn finish(self) -> Vec<u8> {
        self.code
    }

    pub(super) fn copy(&mut self, code: &[u8]) {
        self.code.extend(code);
    }

    pub(super) fn word(&mut self, word: u32) {
        self.copy(&word.to_le_bytes());
    }

    pub(super) fn mov(&mut self, X(to): X, X(from): X) {
        self.word(0xaa00_03e0 | (from << 16 | to) as u32);
    }

    pub(super) fn mov_constant(&mut self, X(to): X, value: u16) {
        self.word(0xd280_0000 | u32::from(value) << 5 | to as u32);
    }

    pub(super) fn mov_all_ones(&mut self, X(to): X) {
        self.word(0x9280_0000 | to as u32);
    }

    /// This is `adrp`, and an `add` unless the address is a multiple of 4 KiB.
    pub(super) fn mov_address(&mut self, X(to): X, address: u64) -> Option<()> {
        let (to, pages) =
            (to as u32, narrow((address >> 12) as i64 - (self.here() >> 12) as i64, 21)?);
        self.word(0x9000_0000 | (pages & 3) << 29 | pages >> 2 << 5 | to);
        if let rest @ 1.. = address as u32 & 0xfff {
            self.word(0x9100_0000 | rest << 10 | to << 5 | to);
        }
        Some(())
    }

    fn words_to(&self, target: u64, bits: u32) -> Option<u32> {
        narrow(target.wrapping_sub(self.here()) as i64 / 4, bits)
    }

    pub(super) fn b(&mut self, target: u64) -> Option<()> {
        self.words_to(target, 26).map(|words| self.word(0x1400_0000 | words))
    }

    pub(super) fn b_if(&mut self, condition: Condition, target: u64) -> Option<()> {
        self.words_to(target, 19)
            .map(|words| self.word(0x5400_0000 | words << 5 | condition as u32))
    }

    pub(super) fn cbnz(&mut self, X(register): X, target: u64) -> Option<()> {
        self.words_to(target, 19).map(|words| self.word(0xb500_0000 | words << 5 | register as u32))
    }

    /// Does what `word` would do at the address `from`, and goes on with the instruction after that one.
    pub(super) fn relocate(&mut self, word: u32, from: u64) -> Option<()> {
        let target = |field: u32, bits| from.wrapping_add_signed(4 * widen(field, bits));
        let distance_bits = match word >> 24 {
            0x14..=0x17 => return self.b(target(word, 26)),
            // These are `b.cond`, `cbz` and `cbnz`, and then `tbz` and `tbnz`.
            0x54 | 0x34 | 0x35 | 0xb4 | 0xb5 => 19,
            0x36 | 0x37 | 0xb6 | 0xb7 => 14,
            // These are `adr` and `adrp`.
            top if top & 0x1f == 0x10 => {
                let distance = widen(word >> 5 << 2 | word >> 29 & 3, 21);
                let address = match top >> 7 {
                    0 => from.wrapping_add_signed(distance),
                    _ => (from & !0xfff).wrapping_add_signed(distance << 12),
                };
                self.mov_address(X(word as usize & 31), address)?;
                return self.b(from + 4);
            }
            _ => {
                self.word(word);
                return self.b(from + 4);
            }
        };
        // A conditional branch does not reach far, so it skips to the second of two plain ones.
        self.word(word & !(((1 << distance_bits) - 1) << 5) | 2 << 5);
        self.b(from + 4)?;
        self.b(target(word >> 5, distance_bits))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_moved_instruction_keeps_its_target() {
        for (word, expected) in [
            (0xa9bd_7bfd, &[0xa9bd_7bfd, 0x1400_4000][..]), // stp; b 0x20004
            (0x17ff_fffc, &[0x1400_3ffc]),                  // b 0x1fff0
            (0xb400_0200, &[0xb400_0040, 0x1400_4000, 0x1400_400e]), // cbz x0, 0x20040
            (0x3707_ff01, &[0x3700_0041, 0x1400_4000, 0x1400_3ff6]), // tbnz w1, #0, 0x1ffe0
            (0xb000_0001, &[0xb000_0081, 0x1400_4000]),     // adrp x1, 0x21000
            (0x1000_0041, &[0x9000_0081, 0x9100_2021, 0x1400_3fff]), // adr x1, 0x20008
        ] {
            let mut code = Assembler::at(0x1_0000);
            code.relocate(word, 0x2_0000).unwrap();
            let expected: Vec<u8> = expected.iter().flat_map(|it: &u32| it.to_le_bytes()).collect();
            assert_eq!(code.finish(), expected, "{word:#x}");
        }
    }

    #[test]
    fn a_jump_reaches_128_mib() {
        let reaches = |target| Assembler::at(1 << 30).b(target).is_some();
        assert!(reaches((1 << 30) - (1 << 27)) && reaches((1 << 30) + (1 << 27) - 4));
        assert!(!reaches((1 << 30) - (1 << 27) - 4) && !reaches((1 << 30) + (1 << 27)));
    }
}
