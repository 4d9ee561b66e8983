//! Looks at the outermost fields of a protobuf message, without decoding them.
//!
//! A pprof file has no magic number, and prost does not say whether its input ended early.

use prost::encoding::{WireType, decode_key, decode_varint};

/// How a run of a profile's fields ends.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Ending {
    Whole { fields: usize },
    InsideField,
    NotAField,
}

pub(super) fn walk(mut bytes: &[u8]) -> Ending {
    let mut fields = 0;
    while !bytes.is_empty() {
        // These are the numbers and types of the fields of `Profile` in pprof's profile.proto.
        let has_length = match decode_key(&mut bytes) {
            Ok((1..=6 | 11 | 13, WireType::LengthDelimited)) => true,
            Ok((7..=10 | 12..=15, WireType::Varint)) => false,
            Ok(_) | Err(_) => return Ending::NotAField,
        };
        let Ok(number) = decode_varint(&mut bytes) else { return Ending::InsideField };
        let length = if has_length { usize::try_from(number).unwrap_or(usize::MAX) } else { 0 };
        let Some(rest) = bytes.get(length..) else { return Ending::InsideField };
        (bytes, fields) = (rest, fields + 1);
    }
    Ending::Whole { fields }
}

/// Whether a file that begins with `head` may be a pprof profile.
pub(super) fn resembles_pprof(head: &[u8]) -> bool {
    // Text can pass for a run of fields. But it lacks the byte 8, which begins most of pprof's messages.
    walk(head) != Ending::NotAField && head.iter().any(|&byte| byte <= 8)
}
