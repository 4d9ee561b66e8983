//! HotSpot's compressed numbers, and the line tables that are made of them.

/// A byte from here up says that more follow.
const CONTINUES: u32 = 192;
/// In a line table: the next step did not fit one byte.
const LONG_STEP: u8 = 0xff;

pub(super) struct Stream<I> {
    bytes: I,
    bias: u32,
}

impl<I: Iterator<Item = u8>> Stream<I> {
    pub(super) fn new(bytes: I, is_biased: bool) -> Self {
        Self { bytes, bias: is_biased.into() }
    }

    /// Up to five bytes, each worth 64 times the one before.
    pub(super) fn unsigned(&mut self) -> Option<u32> {
        let mut sum: u32 = 0;
        for place in 0..5 {
            let byte = u32::from(self.bytes.next()?);
            sum = sum.wrapping_add(byte.checked_sub(self.bias)? << (6 * place));
            if byte < CONTINUES {
                break;
            }
        }
        Some(sum)
    }

    fn signed(&mut self) -> Option<i32> {
        self.unsigned().map(|zigzag| (zigzag >> 1) as i32 ^ -((zigzag & 1) as i32))
    }

    /// Reads a line table: steps in bytecodes and in lines, not always forward, up to a zero.
    pub(super) fn line_of(mut self, bytecode: u16) -> Option<u32> {
        let (mut start, mut line, mut best) = (0_i32, 0_i32, None);
        for _ in 0..=u16::MAX {
            let (bytecodes, lines) = match self.bytes.next()? {
                0 => break,
                LONG_STEP => (self.signed()?, self.signed()?),
                both => ((both >> 3).into(), (both & 7).into()),
            };
            (start, line) = (start.wrapping_add(bytecodes), line.wrapping_add(lines));
            if start == i32::from(bytecode) {
                return line.try_into().ok();
            }
            if start < i32::from(bytecode) && best.is_none_or(|(latest, _)| start >= latest) {
                best = Some((start, line));
            }
        }
        best?.1.try_into().ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_read_with_and_without_the_bias() {
        for (bytes, is_biased, number) in [
            (&[191][..], false, Some(191)),
            (&[192, 1], false, Some(256)),
            (&[1], true, Some(0)),
            (&[192, 2], true, Some(255)),
            (&[0], true, None),
            (&[200], false, None),
        ] {
            assert_eq!(
                Stream::new(bytes.iter().copied(), is_biased).unsigned(),
                number,
                "{bytes:?}"
            );
        }
    }

    #[test]
    fn a_bytecode_has_the_line_that_began_last_before_it() {
        // Line 20 at 0, 22 at 5, and 19 at 9.
        let table = [LONG_STEP, 0, 40, 5 << 3 | 2, LONG_STEP, 8, 5, 0];
        let lines = [0, 4, 5, 8, 30].map(|at| Stream::new(table.into_iter(), false).line_of(at));
        assert_eq!(lines, [20, 20, 22, 22, 19].map(Some));
    }
}
