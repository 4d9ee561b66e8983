//! Folds away CPython's own C frames, which lie between any two Python frames and say nothing of who leaks.

use crate::profile::{Frame, Profile};
use crate::record::CodeKind;

pub(crate) fn fold(profile: &mut Profile) {
    if profile.frames.iter().any(|frame| frame.kind == CodeKind::Python) {
        profile
            .samples
            .iter_mut()
            .for_each(|sample| fold_stack(&mut sample.frames, &profile.frames));
    }
}

/// Folds one stack of indices into `frames`. One without any Python frame stays as it is, since it would
/// have nothing left.
pub fn fold_stack(stack: &mut Vec<u32>, frames: &[Frame]) {
    let own = || stack.iter().filter_map(|&index| frames.get(index as usize));
    if own().any(|frame| frame.kind == CodeKind::Python) {
        let host =
            own().find(|frame| frame.function.as_deref() == Some("_PyEval_EvalFrameDefault"));
        stack.retain(|&index| {
            !frames.get(index as usize).is_some_and(|it| is_interpreters(it, host))
        });
    }
}

/// `eval_loop` may lie in a program that has Python linked in, whose own functions must stay.
fn is_interpreters(frame: &Frame, eval_loop: Option<&Frame>) -> bool {
    let is_pythons = |name: &str| name.trim_start_matches('_').starts_with("Py");
    let version = frame.library.trim_start_matches("lib").strip_prefix("python");
    let is_beside_it = eval_loop.is_some_and(|it| it.library == frame.library);
    frame.kind == CodeKind::Native
        && (version.is_some_and(|version| version.is_empty() || version.starts_with('3'))
            || is_beside_it && frame.function.as_deref().is_none_or(is_pythons))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::Sample;

    /// Each frame is a library and a function. A Python frame has no library.
    fn folded(stack: &str) -> String {
        let frame = |text: &str| {
            let (library, function) = text.split_once(':').unwrap();
            let kind = if library.is_empty() { CodeKind::Python } else { CodeKind::Native };
            Frame {
                kind,
                library: library.to_owned(),
                function: Some(function.to_owned()),
                ..Frame::default()
            }
        };
        let frames: Vec<Frame> = stack.split(' ').map(frame).collect();
        let samples =
            vec![Sample { frames: (0..frames.len() as u32).collect(), ..Sample::default() }];
        let mut profile = Profile { frames, samples, ..Profile::default() };
        fold(&mut profile);
        profile.names_of(&profile.samples[0]).join(" ")
    }

    #[test]
    fn only_the_interpreters_frames_are_folded_and_only_around_python_frames() {
        assert_eq!(
            folded(
                "python3.12:run_mod :load libpython3.so:cfunction_call libtorch_python.so:empty"
            ),
            "load empty"
        );
        assert_eq!(
            folded("game:main game:_PyEval_EvalFrameDefault :tick game:PyObject_Call game:spawn"),
            "main tick spawn"
        );
        assert_eq!(folded("python3.12:main python3.12:Py_Initialize"), "main Py_Initialize");
    }
}
