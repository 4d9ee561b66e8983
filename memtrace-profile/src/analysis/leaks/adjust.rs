//! Brings to the suspects what only the surveys know: how many threads, and which pool.

use super::suspect::Suspect;
use super::tracks::Track;
use crate::survey::Kind;

pub(super) fn adjust_suspects(track: &Track<'_>, suspects: &mut Vec<Suspect>) {
    let growth = track.level().change().max(0) as f64;
    match track.part().kind {
        // Only a little of a thread's stack is ever touched.
        Kind::ThreadStacks => {
            let threads = track.level_by(|part| part.count.unwrap_or(0)).change() as f64;
            let mapped = track.level_by(|part| part.size_bytes.unwrap_or(0)).change() as f64;
            for suspect in
                suspects.iter_mut().filter(|it| it.starts_threads() && threads.min(mapped) > 0.0)
            {
                suspect
                    .count_threads((threads * suspect.held_bytes() as f64 / mapped).round() as u64);
                suspect.count_only((growth / mapped).min(1.0));
            }
        }
        // An arena is mapped for whichever line needs one more object, so its stack blames the wrong line.
        Kind::PythonArenas if growth > 0.0 => {
            let is_arena = |it: &Suspect| {
                let mut callers =
                    it.frames.iter().rev().filter(|frame| !frame.library.starts_with("libc"));
                it.is_mapped
                    && it.held_bytes() as f64 <= 2.0 * growth + (4 << 20) as f64
                    && callers.next().is_some_and(|frame| {
                        frame.library.contains("python") && !frame.library.contains(".cpython-")
                    })
            };
            suspects.retain(|suspect| !is_arena(suspect));
        }
        Kind::Malloc => {
            let fastest = track.ends().and_then(|[first, last]| {
                let before = |name: &str| {
                    first.pools.iter().find(|it| it.name == name).map_or(0, |it| it.in_use_bytes)
                };
                last.pools
                    .iter()
                    .max_by_key(|pool| pool.in_use_bytes.saturating_sub(before(&pool.name)))
            });
            fastest.inspect(|pool| {
                suspects.iter_mut().for_each(|suspect| suspect.name_pool(&pool.name))
            });
        }
        _ => {}
    }
}
