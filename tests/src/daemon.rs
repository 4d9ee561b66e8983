//! A memtraced with a socket and a data directory of its own.

use std::process::Command;

use nix::sys::signal::Signal;

use crate::{Running, Sandbox, Scratch, Source, binary, command};

pub struct Daemon {
    pub process: Running,
    pub socket: String,
    pub data_dir: String,
    _scratch: Scratch,
}

impl Daemon {
    /// Traces a process exactly, whatever that costs.
    pub fn exact(pid: &str) -> Self {
        Self::start(pid, &["--sample", "exact", "--max-overhead", "none"])
    }

    pub fn start(pid: &str, options: &[&str]) -> Self {
        Self::with(pid, |daemon| _ = daemon.args(options))
    }

    /// Returns once the probes are live.
    pub fn with(pid: &str, adjust: impl FnOnce(&mut Command)) -> Self {
        let mut daemon = Self::spawn(pid, adjust);
        daemon.process.read_until(&format!("tracing pid {pid}"));
        daemon
    }

    /// Sends SIGTERM, and returns all that the daemon has logged once it has exited.
    pub fn stop(&mut self) -> String {
        self.process.signal(Signal::SIGTERM);
        let log = self.process.read_to_end();
        assert!(self.process.finish().success(), "{log}");
        log
    }

    /// Returns at once.
    pub fn spawn(pid: &str, adjust: impl FnOnce(&mut Command)) -> Self {
        Self::launch(command(&[&binary("memtraced"), "--pid", pid]), adjust)
    }

    /// With rules for what to trace. Returns once they have been applied to what is there.
    pub fn selecting(sandbox: &Sandbox, options: &[&str]) -> Self {
        let mut daemon = Self::launch(sandbox.command(&[&binary("memtraced")]), |daemon| {
            _ = daemon.args(options)
        });
        daemon.process.read_until("watching for processes");
        daemon
    }

    pub fn launch(mut daemon: Command, adjust: impl FnOnce(&mut Command)) -> Self {
        let scratch = Scratch::default();
        let (socket, data_dir) = (scratch.path("socket"), scratch.path("data"));
        adjust(daemon.args(["--listen", &format!("unix:{socket}"), "--data-dir", &data_dir]));
        Self { process: Running::start(daemon), socket, data_dir, _scratch: scratch }
    }
}

impl Source for Daemon {
    fn options(&self) -> [String; 2] {
        ["--server".to_owned(), format!("unix:{}", self.socket)]
    }
}
