//! The signals that end the daemon. The first asks it to stop in good order, and a second ends it at once.

use std::io;
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use tokio::runtime;
use tokio::signal::unix::{SignalKind, signal};

/// A signal this soon after the first is the same request, arriving twice. `timeout`, for one, signals
/// its child and then the child's whole process group.
const ECHO: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Response {
    Stop,
    Ignore,
    ExitNow,
}

/// Decides what a signal means, given how long ago the first one came, if this is not the first.
fn respond(signal: Signal, since_first: Option<Duration>) -> Response {
    match since_first {
        None => Response::Stop,
        // A hangup only says that the terminal has gone, which is no reason to leave gates behind.
        Some(elapsed) if elapsed < ECHO || signal == Signal::SIGHUP => Response::Ignore,
        Some(_) => Response::ExitNow,
    }
}

/// Calls `stop` on the first SIGTERM, SIGINT or SIGHUP, and ends the process on a second request.
///
/// The listener has its own thread and runtime, so that it still works once the servers have stopped
/// and the daemon is waiting for its disk.
pub(super) fn listen(stop: impl Fn() + Send + 'static) -> io::Result<()> {
    let runtime = runtime::Builder::new_current_thread().enable_io().build()?;
    let entered = runtime.enter();
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut hangup = signal(SignalKind::hangup())?;
    drop(entered);
    let listen = async move {
        let mut first: Option<Instant> = None;
        loop {
            let signal = tokio::select! {
                _ = terminate.recv() => Signal::SIGTERM,
                _ = interrupt.recv() => Signal::SIGINT,
                _ = hangup.recv() => Signal::SIGHUP,
            };
            match respond(signal, first.map(|first| first.elapsed())) {
                Response::Stop => {
                    first = Some(Instant::now());
                    stop();
                }
                Response::Ignore => {}
                Response::ExitNow => exit_now(signal),
            }
        }
    };
    thread::Builder::new().name("signals".into()).spawn(move || runtime.block_on(listen))?;
    Ok(())
}

fn exit_now(signal: Signal) -> ! {
    tracing::error!(
        "{signal} came while stopping, so memtraced exits at once. The last second may not be \
         stored, and traced processes may still have memtrace's sampler (the gate) patched in. \
         Remove it with `memtrace detach --pid PID`"
    );
    // This is the status that a shell reports for a process that the signal has killed.
    std::process::exit(128 + signal as i32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_deliberate_second_signal_ends_the_daemon_at_once() {
        for (signal, milliseconds_since_first, response) in [
            (Signal::SIGTERM, None, Response::Stop),
            (Signal::SIGHUP, None, Response::Stop),
            (Signal::SIGTERM, Some(1), Response::Ignore),
            (Signal::SIGHUP, Some(500), Response::Ignore),
            (Signal::SIGTERM, Some(500), Response::ExitNow),
            (Signal::SIGINT, Some(500), Response::ExitNow),
        ] {
            let since_first = milliseconds_since_first.map(Duration::from_millis);
            assert_eq!(respond(signal, since_first), response, "{signal} after {since_first:?}");
        }
    }
}
