//! memtraced as a user would start it: with a pid, and no limits or sampling of the benchmark's choosing.

use std::path::{self, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;
use tempfile::TempDir;

use crate::bench::tools::Lab;
use crate::session::Session;
use crate::shell::Run;

const SOCKET: &str = "unix:socket";

/// Dropping this ends the daemon, and waits until it has detached.
pub(super) struct Tracer {
    daemon: Session,
    binaries: PathBuf,
    directory: TempDir,
}

impl Tracer {
    /// Returns at once, while the daemon has yet to attach.
    pub(super) fn start(lab: &Lab, pid: u32, options: &[&str]) -> Result<Self> {
        let binaries = path::absolute(lab.target_dir.join("release"))?;
        let directory = tempfile::tempdir_in(&lab.scratch)?;
        let mut command = Command::new(binaries.join("memtraced"));
        command.args(["--pid", &pid.to_string(), "--data-dir", "data", "--listen", SOCKET]);
        command.args(options).current_dir(&directory);
        Ok(Self { daemon: Session::start(command)?, binaries, directory })
    }

    pub(super) fn wait_until_attached(&mut self) -> Result<()> {
        self.daemon.read_until("tracing pid").map(drop)
    }

    /// The greatest overhead that a live trace reports, as a share. It is an error if none is live,
    /// because the service would then have been measured without a tracer.
    pub(super) fn overhead(&self) -> Result<f64> {
        let mut command = Command::new(self.binaries.join("memtrace"));
        command.args(["status", "--format", "json", "--server", SOCKET]);
        let status: Value = serde_json::from_str(&command.current_dir(&self.directory).read()?)?;
        (status["traces"].as_array().into_iter().flatten())
            .filter(|entry| entry["trace"]["end"].is_null())
            .filter_map(|entry| entry["totals"]["levels"]["overhead"].as_f64())
            .reduce(f64::max)
            .with_context(|| format!("memtraced has no live trace of the service: {status}"))
    }
}
