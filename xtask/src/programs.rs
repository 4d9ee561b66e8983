//! Builds memtrace, and the programs that it is tried on.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::install;
use crate::shell::{Run, cargo, root, target_dir};

/// What `tests/programs/Makefile` needs to build everything.
pub(crate) const PACKAGES: &[&str] = &[
    "musl-tools",
    "libjemalloc-dev",
    "libgoogle-perftools-dev",
    "libmimalloc-dev",
    "openjdk-17-jdk",
    "xz-utils",
];

/// Builds the test programs so named, or all of them. Returns their directory.
pub(crate) fn build(names: &[&str]) -> Result<PathBuf> {
    install::debian_packages(&["build-essential"])?;
    let out = target_dir().join("programs");
    fs::create_dir_all(&out)?;
    Command::new("make")
        .args(["--silent", &format!("--jobs={}", std::thread::available_parallelism()?), "-C"])
        .arg(root().join("tests/programs"))
        .arg(format!("OUT={}", out.display()))
        .args(names.iter().map(|name| out.join(name)))
        .run()?;
    Ok(out)
}

/// Returns the directory of the optimized `memtrace` and `memtraced`.
pub(crate) fn build_release() -> Result<PathBuf> {
    cargo()
        .args(["build", "--release", "--package", "memtrace-cli", "--package", "memtrace-daemon"])
        .args(["--package", "memtrace-profile", "--bins", "--examples"])
        .run()?;
    Ok(target_dir().join("release"))
}

/// Lets the tests find a tool's directory among the programs, under its own name.
pub(crate) fn link(tool: &Path) -> Result<()> {
    let link = target_dir().join("programs").join(tool.file_name().unwrap_or_default());
    let _ = fs::remove_file(&link);
    Ok(std::os::unix::fs::symlink(tool, link)?)
}
