//! Puts a stack's Python frames in order among its native ones.

use memtrace_common::frame::{Frame, ModuleId};
use memtrace_common::memory::Outcome;
use memtrace_common::walk::python::PythonFrame;

use crate::model::RawStack;

/// The frames that one call of the eval loop runs, innermost first.
#[derive(Default)]
struct Call {
    frames: Vec<Frame>,
    /// The index of the call's own frame among the native ones, if the walk has got that far.
    native: Option<usize>,
}

/// `name` gives the frame that is to stand for a Python frame, or `None` to leave that out.
pub(super) fn interleave(stack: &mut RawStack, name: impl FnMut(PythonFrame) -> Option<Frame>) {
    let Some(start) = stack.frames.iter().position(|frame| frame.module().is_python()) else {
        return;
    };
    let mut words = stack.frames.split_off(start);
    let mut natives =
        words.split_off(words.iter().take_while(|word| word.module().is_python()).count());
    let (calls, cut) = calls(&words, name);

    let outermost =
        calls.last().and_then(|call| call.native).filter(|&index| index < natives.len());
    if let Some(outermost) = outermost.filter(|_| cut.is_none())
        && let Some(entry) =
            natives[outermost..].iter().position(|&frame| is_greenlets(frame, stack))
    {
        // Beyond a greenlet's entry lies what its parent had on the stack once, or another greenlet has now.
        natives.truncate(outermost + entry + 1);
        stack.cut = None;
    } else if let Some(outcome) = cut {
        // Further out, the native frames would seem to be all that there is.
        natives.truncate(
            calls.iter().rev().find_map(|call| call.native).map_or(usize::MAX, |index| index + 1),
        );
        stack.cut = RawStack::cut_for(outcome);
    }

    let mut calls = calls.into_iter().peekable();
    for (index, native) in natives.into_iter().enumerate() {
        while let Some(call) = calls.next_if(|call| call.native.is_some_and(|own| own <= index)) {
            stack.frames.extend(call.frames);
        }
        stack.frames.push(native);
    }
    // Python's frames are whole even where the native walk has stopped short.
    stack.frames.extend(calls.flat_map(|call| call.frames));
}

/// The calls that the words tell of, and why there are no more if the chain was cut.
fn calls(
    mut words: &[Frame],
    mut name: impl FnMut(PythonFrame) -> Option<Frame>,
) -> (Vec<Call>, Option<Outcome>) {
    let (mut calls, mut call, mut cut) = (Vec::new(), Call::default(), None);
    while let Some(&word) = words.split_off_first() {
        match word.module() {
            ModuleId::PYTHON_CODE => {
                let frame =
                    words.split_off_first().map(|&place| PythonFrame::unpack([word, place]));
                call.frames.extend(frame.and_then(&mut name));
            }
            ModuleId::PYTHON_CUT => cut = Some(Outcome::from_code(word.address())),
            module => {
                call.native = (module == ModuleId::PYTHON_CALL).then_some(word.address() as usize);
                calls.push(std::mem::take(&mut call));
            }
        }
    }
    calls.push(call);
    calls.retain(|call| !call.frames.is_empty());
    (calls, cut)
}

fn is_greenlets(frame: Frame, stack: &RawStack) -> bool {
    stack.binary_of(frame).is_some_and(|binary| binary.name().starts_with("_greenlet."))
}

#[cfg(test)]
mod tests {
    use memtrace_profile::record::Cut;

    use super::*;

    /// A letter is a Python frame, a digit a mark that was passed in that native frame, `?` one that was
    /// not, and `!` a cut. There are three native frames, which come out as digits.
    fn interleaved(words: &str) -> (String, Option<Cut>) {
        let word = |symbol: u8| match symbol {
            b'0'..=b'9' => vec![Frame::new(ModuleId::PYTHON_CALL, (symbol - b'0').into())],
            b'?' => vec![Frame::new(ModuleId::PYTHON_MARK, 0x7000)],
            b'!' => vec![Frame::new(ModuleId::PYTHON_CUT, Outcome::TooDeep as u64)],
            _ => vec![
                Frame::new(ModuleId::PYTHON_CODE, symbol.into()),
                Frame::new(ModuleId::PYTHON_PLACE, 0),
            ],
        };
        let natives = b"012".map(|digit| Frame::new(ModuleId(1), digit.into()));
        let mut stack =
            RawStack::new(words.bytes().flat_map(word).chain(natives).collect(), Outcome::Complete);
        interleave(&mut stack, |frame| {
            (frame.code != u64::from(b'x')).then_some(Frame(frame.code))
        });
        (stack.frames.iter().map(|frame| char::from(frame.address() as u8)).collect(), stack.cut)
    }

    #[test]
    fn python_frames_go_inside_the_call_that_runs_them() {
        assert_eq!(interleaved(""), ("012".to_owned(), None));
        assert_eq!(interleaved("axb1c2"), ("0ab1c2".to_owned(), None));
        assert_eq!(interleaved("a0b?c"), ("a012bc".to_owned(), None));
        assert_eq!(interleaved("a1b!"), ("0a1b".to_owned(), Some(Cut::TooDeep)));
    }
}
