//! Builds memtrace, and the programs that it is tried on.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::arch::Arch;
use crate::install;
use crate::shell::{Run, cargo, root, target_dir};

/// What `tests/programs/Makefile` needs to build everything.
pub(crate) const PACKAGES: &[&str] = &[
    "musl-tools",
    "libapr1-dev",
    "libnetty-java",
    "libprotobuf-dev",
    "libpython3.11",
    "libboost-context-dev",
    "libjemalloc-dev",
    "libgoogle-perftools-dev",
    "libmimalloc-dev",
    "openjdk-17-jdk",
    "xz-utils",
    "zlib1g-dev",
];

/// Builds the test programs so named, or all of them. Returns their directory.
pub(crate) fn build(names: &[&str]) -> Result<PathBuf> {
    Arch::HOST.install_compilers()?;
    let out = target_dir().join("programs");
    make(&out)?.args(names).run()?;
    Ok(out)
}

/// The command that builds test programs into the directory `out`.
pub(crate) fn make(out: &Path) -> Result<Command> {
    fs::create_dir_all(out)?;
    replace_link(&root().join("tests/programs"), &out.join("source"))?;
    let mut make = Command::new("make");
    make.args(["--silent", &format!("--jobs={}", std::thread::available_parallelism()?), "-C"])
        .arg(out)
        .arg("--file=source/Makefile")
        .arg(format!("RUST_TARGET={}", rust_target_dir()?.display()));
    Ok(make)
}

/// Where cargo builds the test programs that are written in Rust.
///
/// jemalloc's `configure` refuses a directory with a space in its path, and its Makefile quotes nothing.
/// So a checkout with such a path gets a directory in the cache.
pub(crate) fn rust_target_dir() -> Result<PathBuf> {
    let is_plain = |path: &Path| {
        path.to_string_lossy().chars().all(|c| c.is_alphanumeric() || "/._-+".contains(c))
    };
    let usual = target_dir().join("programs/rust-target");
    if is_plain(&usual) {
        return Ok(usual);
    }
    let mut checkout = DefaultHasher::new();
    usual.hash(&mut checkout);
    let cached = install::cache_dir()?.join(format!("rust-target-{:016x}", checkout.finish()));
    ensure!(
        is_plain(&cached),
        "jemalloc cannot be built in {} or in {}. Set XDG_CACHE_HOME to a path without spaces or punctuation",
        usual.display(),
        cached.display()
    );
    Ok(cached)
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
    replace_link(tool, &target_dir().join("programs").join(tool.file_name().unwrap_or_default()))
}

pub(crate) fn replace_link(original: &Path, link: &Path) -> Result<()> {
    let _ = fs::remove_file(link);
    Ok(std::os::unix::fs::symlink(original, link)?)
}
