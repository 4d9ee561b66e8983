//! `memtrace record`: the daemon's tracer and store, for one process or command, into one file.

mod file;
mod progress;

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{ExitCode, ExitStatus};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::thread;

use anyhow::{Context, Result};
use memtrace_setup::TracingOptions;
use memtrace_setup::access::sudo_user;
use memtrace_tracer::{Command, Launched, OnExit, Pid, Policy, Process, Tracer, ptrace_ban};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::SignalFd;
use tracing::Level;

use self::file::Recording;

/// As `env` and `timeout` do, so that it is not taken for the command's own status.
const OWN_FAILURE: u8 = 125;

#[derive(clap::Args)]
#[command(after_help = "\
This needs root, but no daemon. Read the file with -i, as in `memtrace flame -i FILE`, on any \
machine. With a command, `record` waits for the command and all its descendants. It exits with \
the command's status, or with 125 if memtrace itself fails.

Examples:
  sudo memtrace record --pid 1234 --duration 5m         trace a running process for 5 minutes
  sudo memtrace record -o test.memtrace -- make test    trace a command from its start
  memtrace flame -i test.memtrace --at peak > out.svg   then draw its memory at the peak")]
pub(crate) struct Record {
    /// Trace this running process, until it ends or you press Ctrl-C
    #[arg(
        long,
        value_name = "PID",
        required_unless_present = "command",
        conflicts_with = "command"
    )]
    pid: Option<Pid>,
    /// Run the command as this user [default: the user who ran sudo]
    #[arg(long, conflicts_with = "pid")]
    user: Option<String>,
    /// The file to write [default: NAME-PID.memtrace, from the process's name and ID]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// The command to run and trace from its start, with its arguments; put `--` before it
    #[arg(trailing_var_arg = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    tracing: TracingOptions,
}

impl Record {
    pub(crate) fn run(self) -> ExitCode {
        let (recorded, failure) = match self.pid {
            Some(pid) => (self.attach(pid).map(|()| 0), 1),
            None => (self.launch(), OWN_FAILURE),
        };
        recorded.inspect_err(|error| eprintln!("memtrace: {error:#}")).unwrap_or(failure).into()
    }

    fn attach(self, pid: Pid) -> Result<()> {
        memtrace_setup::log::init(Level::INFO);
        let process = Process::select(pid)?;
        let recording = Recording::plan(self.output, &process.name()?, pid)?;
        let signals = block_signals()?;
        let policy = self.tracing.pid_policy();
        let mut tracer = Tracer::new(self.tracing.settings())?;
        tracer.follow(&process, policy)?;
        let handle = tracer.handle();
        thread::spawn(move || signals.read_signal().map(|_| handle.stop()));
        recording.fill(tracer)
    }

    fn launch(self) -> Result<u8> {
        memtrace_setup::log::init(Level::WARN);
        let launched = Command::new(&self.command, self.user.as_deref(), sudo_user())?.fork()?;
        let name = Path::new(&self.command[0]).file_name().unwrap_or_default().to_string_lossy();
        let recording = Recording::plan(self.output, &name, launched.pid())?;
        let signals = block_signals()?;
        let mut tracer = Tracer::new(self.tracing.settings())?;
        let outcome = start(launched, self.tracing.launch_policy(), &mut tracer, signals)?;
        // Tracing may end first, by `--duration` or by failing. The command is waited for anyway.
        let recorded = recording.fill(tracer);
        let status = outcome.recv().context("cannot get the exit status of the command")??;
        recorded?;
        Ok(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(0) as u8)
    }
}

/// Call this before any thread starts, so that all inherit the mask.
fn block_signals() -> Result<SignalFd> {
    let signals = Signal::SIGINT | Signal::SIGTERM | Signal::SIGHUP | Signal::SIGQUIT;
    SigSet::thread_block(&signals)?;
    Ok(SignalFd::new(&signals)?)
}

/// Runs the command, and gives its status when it has ended. The tracer is stopped when its last
/// descendant has ended too, or once there has been a signal.
fn start(
    launched: Launched,
    policy: Policy,
    tracer: &mut Tracer,
    signals: SignalFd,
) -> Result<mpsc::Receiver<Result<ExitStatus>>> {
    let (has_exited, was_signalled) =
        (Arc::new(AtomicBool::new(false)), Arc::new(AtomicBool::new(false)));
    let command = nix::unistd::Pid::from_raw(launched.pid().0 as i32);
    thread::spawn({
        let (has_exited, was_signalled, tracer) =
            (has_exited.clone(), was_signalled.clone(), tracer.handle());
        move || {
            while let Ok(Some(info)) = signals.read_signal() {
                was_signalled.store(true, SeqCst);
                if has_exited.load(SeqCst) {
                    tracer.stop();
                // A signal from the terminal has reached the command already.
                } else if info.ssi_code != nix::libc::SI_KERNEL {
                    let _ = kill(command, Signal::try_from(info.ssi_signo as i32).ok());
                }
            }
        }
    });
    let ((sender, outcome), handle) = (mpsc::channel(), tracer.handle());
    let on_exit = move |status, has_descendants| {
        has_exited.store(true, SeqCst);
        let _ = sender.send(status);
        if was_signalled.load(SeqCst) {
            handle.stop();
        } else if has_descendants {
            tracing::warn!(
                "the command has ended, and its descendants are still traced. Press Ctrl-C to stop"
            );
        }
    };
    match ptrace_ban() {
        None => tracer.launch(launched, policy, Box::new(on_exit))?,
        Some(ban) => {
            tracing::warn!(
                "{ban}, so memtrace cannot pause the command while it sets up tracing. The command \
                 is traced as with --pid, and the first moments of each of its processes are \
                 missed"
            );
            start_unheld(launched, policy, tracer, Box::new(on_exit))?;
        }
    }
    Ok(outcome)
}

/// Runs the command without ptrace, and attaches to it as soon as it runs.
fn start_unheld(
    mut launched: Launched,
    policy: Policy,
    tracer: &mut Tracer,
    on_exit: OnExit,
) -> Result<()> {
    launched.start_unheld()?;
    let followed = Process::select(launched.pid()).and_then(|it| tracer.follow(&it, policy));
    // The command is waited for even if it could not be traced.
    thread::spawn(move || {
        let status = launched.wait();
        on_exit(followed.map(|()| status), false);
    });
    Ok(())
}
