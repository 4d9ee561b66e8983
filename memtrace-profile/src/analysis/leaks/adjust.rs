//! Brings to the suspects what only the surveys know: how many threads, and which pool.

use super::suspect::Suspect;
use super::tracks::Track;
use crate::profile::PYTHON_ARENAS;
use crate::survey::Kind;

pub(super) fn adjust_suspects(track: &Track<'_>, suspects: &mut Vec<Suspect>) {
    let kind = track.part().kind;
    suspects.retain(|it| it.function != PYTHON_ARENAS);
    if kind == Kind::ThreadStacks {
        count_threads(track, suspects);
    } else if kind == Kind::PythonArenas {
        drop_arenas(track, suspects);
    } else if kind == Kind::Malloc {
        name_pools(track, suspects);
    }
}

/// Only a little of a thread's stack is ever touched, so its mapping says too much.
fn count_threads(stacks: &Track<'_>, suspects: &mut [Suspect]) {
    let resident = stacks.level().change().max(0) as f64;
    let threads = stacks.level_by(|part| part.count.unwrap_or(0)).change() as f64;
    let mapped = stacks.level_by(|part| part.size_bytes.unwrap_or(0)).change() as f64;
    for suspect in suspects.iter_mut().filter(|it| it.starts_threads() && threads.min(mapped) > 0.0)
    {
        suspect.count_threads((threads * suspect.held_bytes() as f64 / mapped).round() as u64);
        suspect.count_only((resident / mapped).min(1.0));
    }
}

/// CPython maps an arena for whichever line needs one more object, so that stack blames the wrong line.
/// The tracer leaves such stacks in only for a release of Python that it does not know.
fn drop_arenas(arenas: &Track<'_>, suspects: &mut Vec<Suspect>) {
    // The surveys begin a moment after the trace, and an arena is mapped before it is filled.
    const SLACK_BYTES: u64 = 4 << 20;
    let growth = arenas.level().change().max(0) as u64;
    let is_interpreters = |suspect: &Suspect| {
        let caller = suspect.frames.iter().rfind(|frame| !frame.library.starts_with("libc"));
        caller.is_some_and(|it| it.library.contains("python") && !it.library.contains(".cpython-"))
    };
    suspects.retain(|it| {
        !(growth > 0
            && it.is_mapped
            && it.held_bytes() <= 2 * growth + SLACK_BYTES
            && is_interpreters(it))
    });
}

fn name_pools(heap: &Track<'_>, suspects: &mut [Suspect]) {
    let Some([first, last]) = heap.ends() else { return };
    let before =
        |name: &str| first.pools.iter().find(|it| it.name == name).map_or(0, |it| it.in_use_bytes);
    let fastest =
        last.pools.iter().max_by_key(|it| it.in_use_bytes.saturating_sub(before(&it.name)));
    fastest.inspect(|pool| suspects.iter_mut().for_each(|suspect| suspect.name_pool(&pool.name)));
}
