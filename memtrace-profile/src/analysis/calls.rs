//! Brings a stack into the short form that a scan of a heap keeps.

use super::interpreter;
use super::leaks::origin_of;
use crate::profile::Frame;
use crate::survey::heap::Call;

const MAX_CALLS: usize = 16;
/// A longer name or path keeps only this many bytes at each of its ends.
const END_BYTES: usize = 100;

/// The innermost calls of a stack, without CPython's own frames. Both lists begin with the outermost.
pub fn innermost(frames: &[Frame]) -> Vec<Call> {
    let origin = origin_of(&Vec::from_iter(frames));
    let mut shown: Vec<u32> = (0..frames.len() as u32).collect();
    interpreter::fold_stack(&mut shown, frames);
    let kept = shown[shown.len().saturating_sub(MAX_CALLS)..].iter();
    let call = |frame: &Frame| Call {
        function: abridged(&frame.name()),
        source: frame.source().as_deref().map(abridged),
        inlined: frame.inlined,
        is_origin: origin == Some(frame),
    };
    kept.map(|&index| call(&frames[index as usize])).collect()
}

fn abridged(text: &str) -> String {
    if text.len() <= 2 * END_BYTES {
        return text.to_owned();
    }
    let (head, tail) =
        (text.floor_char_boundary(END_BYTES), text.ceil_char_boundary(text.len() - END_BYTES));
    format!("{}…{}", &text[..head], &text[tail..])
}
