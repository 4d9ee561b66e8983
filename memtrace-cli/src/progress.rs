//! A line on the terminal that says what a slow command is doing, and for how long it has run.

use std::io::{self, IsTerminal, Write};
use std::sync::LazyLock;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use memtrace_profile::text::printable;

/// A command that ends sooner than this shows no progress.
const QUIET: Duration = Duration::from_secs(1);
const REDRAW: Duration = Duration::from_millis(100);

/// The command's first step began at this moment, so several short steps add up to a slow command.
static BEGUN: LazyLock<Instant> = LazyLock::new(Instant::now);

/// The line shows for as long as this lives. Nothing else may write to the terminal meanwhile.
pub(crate) struct Progress(Option<(Sender<String>, JoinHandle<()>)>);

impl Progress {
    pub(crate) fn start(step: &'static str) -> Self {
        let begun = *BEGUN;
        Self(has_terminal().then(|| {
            let (steps, news) = mpsc::channel();
            let drawer = thread::spawn(move || {
                let (mut step, mut is_shown) = (step.to_owned(), false);
                loop {
                    match news.recv_timeout(REDRAW) {
                        Ok(next) => step = next,
                        Err(RecvTimeoutError::Timeout) => {}
                        Err(RecvTimeoutError::Disconnected) => break,
                    }
                    is_shown = begun.elapsed() >= QUIET;
                    if is_shown {
                        draw(&format!("{step}… {:.1} s", begun.elapsed().as_secs_f64()));
                    }
                }
                if is_shown {
                    draw("");
                }
            });
            (steps, drawer)
        }))
    }

    pub(crate) fn set_step(&self, step: &str) {
        // The drawer ends only when this is dropped.
        self.0.iter().for_each(|(steps, _)| _ = steps.send(printable(step).into_owned()));
    }

    /// Shows `step` while `work` runs.
    pub(crate) fn during<T>(step: &'static str, work: impl FnOnce() -> T) -> T {
        let _progress = Self::start(step);
        work()
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if let Some((steps, drawer)) = self.0.take() {
            drop(steps);
            let _ = drawer.join();
        }
    }
}

/// Replaces the line that the cursor is on. A terminal that has gone away is no reason to fail.
fn draw(line: &str) {
    let _ = write!(io::stderr(), "\r{line}\x1b[K");
}

/// Whether standard error is a terminal that this command may draw on. A job in the background would scribble
/// on the shell.
pub(crate) fn has_terminal() -> bool {
    #[cfg(unix)]
    if nix::unistd::tcgetpgrp(io::stderr()) != Ok(nix::unistd::getpgrp()) {
        return false;
    }
    io::stderr().is_terminal() && std::env::var_os("TERM").is_none_or(|kind| kind != "dumb")
}
