//! The kernel walks Python's frames, and tells pymalloc's blocks from those of `malloc`.

use memtrace_tests::arch::PYTHON_MAIN;
use memtrace_tests::{Recording, Source, assert_near, program};

#[test]
fn python_objects_have_their_lines_in_order_among_native_frames() {
    let code = "
import posix
def small(_): return [b'x' * size for size in [300] * 10_000]
def shrunk(pipe): return [posix.write(pipe[1], b'x' * 400) and posix.read(pipe[0], 8192) for _ in range(8000)]
kept = list(map(small, [0])), shrunk(posix.pipe())
posix._exit(0)";
    let words = [&*program("python-shared"), "-S", "-X", "utf8", "-c", code];
    let report = Recording::with(&["--sample", "4KiB"], &words, |_| {}).report(&[]);
    // A bytes object has a header of 33 bytes, and a list a pointer to each.
    assert_near(report.under("small"), 10_000 * 341, 0.2);
    assert_near(report.under("shrunk"), 8000 * 441, 0.2);
    let largest = report.samples.iter().find(|sample| sample.has("small")).unwrap();
    let eval = "_PyEval_EvalFrameDefault";
    assert!(largest.passes_through(&[PYTHON_MAIN, eval, "<module>", eval, "small"]), "{largest:?}");
    assert!(largest.frames.iter().any(|frame| frame["function"] == "small" && frame["line"] == 3));
}
