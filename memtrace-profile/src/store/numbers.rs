//! Numbers in LEB128: seven bits to a byte, lowest first, with the high bit set in all but the last.
//!
//! A query on a day of history reads a hundred million of them, nearly all of up to three bytes.
//! Those are read in line, and the `leb128` crate reads the rest.

use std::num::NonZero;

/// The most bytes that one number takes.
pub(super) const MAX_BYTES: usize = 10;

pub(super) fn put(bytes: &mut Vec<u8>, value: impl Into<u64>) {
    leb128::write::unsigned(bytes, value.into()).expect("a vector takes any write");
}

/// Takes a number off the front of `bytes`. Returns `None` if it is cut short, or too large for `T`.
#[inline(always)]
pub(super) fn take<T: TryFrom<u64>>(bytes: &mut &[u8]) -> Option<T> {
    let low = |byte: u8| u64::from(byte & 0x7f);
    let value;
    (value, *bytes) = match **bytes {
        [a @ ..0x80, ref rest @ ..] => (low(a), rest),
        [a, b @ ..0x80, ref rest @ ..] => (low(a) | low(b) << 7, rest),
        [a, b, c @ ..0x80, ref rest @ ..] => (low(a) | low(b) << 7 | low(c) << 14, rest),
        _ => read_long(bytes).map(|(value, length)| (value, &bytes[length.get()..]))?,
    };
    T::try_from(value).ok()
}

/// Returns a number and its length, which fit in two registers where a number and a slice would not.
#[cold]
#[inline(never)]
fn read_long(bytes: &[u8]) -> Option<(u64, NonZero<usize>)> {
    let mut rest = bytes;
    let value = leb128::read::unsigned(&mut rest).ok()?;
    Some((value, NonZero::new(bytes.len() - rest.len())?))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn numbers_of_every_length_come_back() {
        let edges = (0..64).flat_map(|bits| [(1_u64 << bits) - 1, 1 << bits, u64::MAX >> bits]);
        let mut bytes = Vec::new();
        edges.clone().for_each(|value| put(&mut bytes, value));
        let rest = &mut &bytes[..];
        assert_eq!(Vec::from_iter(std::iter::from_fn(|| take::<u64>(rest))), Vec::from_iter(edges));
    }

    #[test]
    fn a_number_that_is_too_large_for_its_type_is_refused() {
        assert_eq!(take::<u8>(&mut &[0xff, 1][..]), Some(255));
        assert_eq!(take::<u8>(&mut &[0x80, 2][..]), None);
    }

    proptest! {
        #[test]
        fn any_bytes_read_as_the_leb128_crate_reads_them(
            bytes in prop::collection::vec(prop_oneof![1 => 0..0x80_u8, 4 => 0x80_u8..], 0..14),
        ) {
            let (rest, mut theirs) = (&mut &bytes[..], &bytes[..]);
            let expected = leb128::read::unsigned(&mut theirs).ok().map(|value| (value, theirs));
            prop_assert_eq!(take(rest).map(|value| (value, *rest)), expected);
        }
    }
}
