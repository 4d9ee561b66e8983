//! From an instruction to its line, by the table in its code object.

/// `Objects/lnotab_notes.txt` and `InternalDocs/code_objects.md` in CPython describe these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum LineFormat {
    /// In 3.9 each pair of bytes says how far on the next line starts, and how the number changes there.
    Starts,
    /// In 3.10 each pair has the length of a stretch of bytecode, and how the number changes for it.
    Lengths,
    /// From 3.11 on each stretch has an entry of its own length, which gives columns too.
    Locations,
}

/// In 3.10 this change says that a stretch has no line.
const NO_LINE: i8 = i8::MIN;

impl LineFormat {
    /// `instruction` is as the release's frames count it. The compiler gives some instructions no line.
    pub(super) fn line(self, table: &[u8], first_line: u32, instruction: u32) -> Option<u32> {
        let pairs =
            table.as_chunks().0.iter().map(|&[bytes, change]| (u32::from(bytes), change as i8));
        match self {
            Self::Starts => {
                let mut start = 0;
                let passed = pairs.take_while(|&(distance, _)| {
                    start += distance;
                    start <= instruction
                });
                first_line.checked_add_signed(passed.map(|(_, change)| i32::from(change)).sum())
            }
            Self::Lengths => {
                let stretches = pairs
                    .map(|(bytes, change)| (bytes, (change != NO_LINE).then_some(change.into())));
                line_of(stretches, first_line, 2 * instruction)
            }
            Self::Locations => line_of(
                table.chunk_by(|_, next| next & 0x80 == 0).map(location),
                first_line,
                instruction,
            ),
        }
    }
}

/// Each stretch is a number of bytes, and the change of the line if it has one.
fn line_of(
    stretches: impl Iterator<Item = (u32, Option<i32>)>,
    mut line: u32,
    offset: u32,
) -> Option<u32> {
    let mut end = 0;
    for (bytes, change) in stretches {
        (end, line) = (end + bytes, line.checked_add_signed(change.unwrap_or(0))?);
        if offset < end {
            return change.map(|_| line);
        }
    }
    None
}

/// Only an entry's first byte has its top bit set. The rest of that byte is a form and a length.
fn location(entry: &[u8]) -> (u32, Option<i32>) {
    let (form, units) = (entry[0] >> 3 & 15, u32::from(entry[0] & 7) + 1);
    let change = match form {
        0..=9 => Some(0),
        10..=12 => Some(i32::from(form) - 10),
        13 | 14 => {
            // A number has six bits in each byte, lowest first, and its lowest bit is its sign.
            let length = entry[1..].iter().take(4).take_while(|byte| *byte & 0x40 != 0).count() + 1;
            let number = entry[1..]
                .iter()
                .take(length)
                .rev()
                .fold(0, |high, byte| high << 6 | i32::from(byte & 0x3f));
            Some(if number & 1 == 0 { number >> 1 } else { -(number >> 1) })
        }
        _ => None,
    };
    (2 * units, change)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_format_goes_forward_and_back_and_has_instructions_without_a_line() {
        let lines = |format: LineFormat, table: &[u8], at: [u32; 4]| {
            at.map(|it| format.line(table, 10, it).unwrap_or(0))
        };
        assert_eq!(
            lines(LineFormat::Starts, &[0, 1, 4, 127, 0, 3, 2, 0xff], [0, 3, 4, 90]),
            [11, 11, 141, 140]
        );
        assert_eq!(
            lines(LineFormat::Lengths, &[4, 1, 2, 0x80, 2, 0xff], [1, 2, 3, 4]),
            [11, 0, 10, 0]
        );
        let table = [0xd9, 4, 9, 0xf8, 0xe8, 0x48, 3, 0xf0, 3, 0, 1, 1];
        assert_eq!(lines(LineFormat::Locations, &table, [2, 4, 6, 8]), [11, 0, 111, 110]);
    }
}
