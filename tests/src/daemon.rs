//! A memtraced with a socket and a data directory of its own.

use std::process::Command;

use crate::{Running, Scratch, Source, binary, command};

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

    /// Returns at once.
    pub fn spawn(pid: &str, adjust: impl FnOnce(&mut Command)) -> Self {
        let scratch = Scratch::default();
        let (socket, data_dir) = (scratch.path("socket"), scratch.path("data"));
        let listen = format!("unix:{socket}");
        let mut daemon = command(&[
            &binary("memtraced"),
            "--pid",
            pid,
            "--listen",
            &listen,
            "--data-dir",
            &data_dir,
        ]);
        adjust(&mut daemon);
        Self { process: Running::start(daemon), socket, data_dir, _scratch: scratch }
    }
}

impl Source for Daemon {
    fn options(&self) -> [String; 2] {
        ["--server".to_owned(), format!("unix:{}", self.socket)]
    }
}
