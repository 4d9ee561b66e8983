//! The main job, on a program that leaks.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::programs;
use crate::session::Session;
use crate::shell::{Run, as_root, target_dir};

pub(crate) const LEAK: &str = "session::copy_token";

pub(crate) fn run() -> Result<()> {
    show(&programs::build_release()?, &target_dir().join("demo"))
}

/// With the memtrace in `binaries`, and into `directory`.
pub(crate) fn show(binaries: &Path, directory: &Path) -> Result<()> {
    let leaky = programs::build(&["leaky"])?.join("leaky");

    let mut service = Session::start(Command::new(leaky))?;
    service.read_until("ready")?;
    let pid = service.pid().to_string();
    eprintln!("\nA leaking service is running, as pid {pid}. This is where its memory is.\n");
    as_root(&[], binaries.join("memtrace")).args(["explain", "--pid", &pid]).run()?;
    eprintln!("\nTracing it for five seconds.\n");

    let (data, svg) = (directory.join("data"), directory.join("flame.svg"));
    std::fs::create_dir_all(directory)?;
    let socket = std::env::temp_dir().join(format!("memtrace-demo-{pid}.sock"));
    let mut daemon = as_root(&[], binaries.join("memtraced"));
    daemon.args([
        "--pid",
        &pid,
        "--duration",
        "5s",
        "--listen",
        &format!("unix:{}", socket.display()),
    ]);
    daemon.arg("--data-dir").arg(&data).run()?;

    let memtrace = |arguments: &[&str]| {
        let mut command = Command::new(binaries.join("memtrace"));
        command.args(arguments).args(["--pid", &pid, "-i"]).arg(&data);
        command
    };
    eprintln!();
    memtrace(&["status"]).run()?;
    eprintln!();
    memtrace(&["flame", "--since", "10m", "-o", &svg.to_string_lossy()]).run()?;
    ensure!(std::fs::read_to_string(&svg)?.contains(LEAK), "the flamegraph does not name {LEAK}");
    eprintln!("\nThe leak is in {LEAK}. Open {} in a browser.", svg.display());
    Ok(())
}
