//! Installs what a task lacks: Debian packages on the system, and everything else in a cache.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result};

use crate::shell::{Run, as_root, cargo};

/// Where tools and kernels are kept between runs.
pub(crate) fn cache_dir() -> Result<PathBuf> {
    let base = env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".cache")))
        .context("neither XDG_CACHE_HOME nor HOME is set")?;
    Ok(base.join("memtrace-dev"))
}

pub(crate) fn has_program(name: &str) -> bool {
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|dir| dir.join(name).is_file())
}

fn apt_update() -> Result<()> {
    as_root(&[], "apt-get").args(["update", "-qq"]).run()
}

pub(crate) fn debian_packages(packages: &[&str]) -> Result<()> {
    if !has_program("dpkg-query") {
        eprintln!("this is not Debian: install the equivalents of {}", packages.join(", "));
        return Ok(());
    }
    let is_installed = |package: &str| {
        let mut query = Command::new("dpkg-query");
        query.args(["-W", "-f=${db:Status-Status}", package]).stderr(Stdio::null());
        query.output().is_ok_and(|output| output.stdout.starts_with(b"installed"))
    };
    let missing: Vec<&str> = packages.iter().copied().filter(|name| !is_installed(name)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    apt_update()?;
    as_root(&[("DEBIAN_FRONTEND", "noninteractive".as_ref())], "apt-get")
        .args(["install", "-y", "-qq", "--no-install-recommends"])
        .args(missing)
        .run()
}

/// Installs one conda-forge package, such as `openjdk=25`, and returns its prefix.
pub(crate) fn conda_package(package: &str) -> Result<PathBuf> {
    let prefix = cache_dir()?.join(package.replace('=', "-"));
    if !prefix.join("conda-meta/history").exists() {
        let installer = ["micromamba", "mamba", "conda"]
            .into_iter()
            .find(|name| has_program(name))
            .with_context(|| format!("{package} comes from conda-forge: install micromamba"))?;
        Command::new(installer)
            .args(["create", "-y", "-q", "-c", "conda-forge", "-p"])
            .arg(&prefix)
            .arg(package)
            .run()?;
    }
    Ok(prefix)
}

/// Installs packages from PyPI for `python` into a directory with this name, and returns that.
pub(crate) fn wheels(name: &str, python: &Path, packages: &[&str]) -> Result<PathBuf> {
    let (prefix, wanted) = (cache_dir()?.join(name), packages.join("\n"));
    let list = prefix.join("requirements.txt");
    if fs::read_to_string(&list).ok().as_ref() != Some(&wanted) {
        Command::new(python)
            .args([
                "-m",
                "pip",
                "install",
                "--quiet",
                "--upgrade",
                "--only-binary=:all:",
                "--target",
            ])
            .arg(&prefix)
            .args(packages)
            .run()?;
        fs::write(list, wanted)?;
    }
    Ok(prefix)
}

/// Unpacks a Debian package under `name`, for one that would start a service or a kernel if it were installed.
pub(crate) fn unpacked_package(
    name: &str,
    package: impl FnOnce() -> Result<String>,
) -> Result<PathBuf> {
    unpacked(name, |scratch| {
        apt_update()?;
        Command::new("apt-get").args(["download", "-qq", &package()?]).current_dir(scratch).run()
    })
}

/// `download` leaves Debian packages in the directory that it is given.
pub(crate) fn unpacked(name: &str, download: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let prefix = cache_dir()?.join(name);
    if !prefix.exists() {
        fs::create_dir_all(cache_dir()?)?;
        let scratch = tempfile::tempdir_in(cache_dir()?)?;
        download(scratch.path())?;
        Command::new("sh")
            .args(["-c", r#"for package in *.deb; do dpkg-deb -x "$package" root || exit; done"#])
            .current_dir(scratch.path())
            .run()?;
        fs::rename(scratch.path().join("root"), &prefix)?;
    }
    Ok(prefix)
}

/// Builds a tool from crates.io with these `variables` set, and returns the directory that holds it.
pub(crate) fn cargo_tool(
    name: &str,
    version: &str,
    variables: &[(&str, &Path)],
) -> Result<PathBuf> {
    let prefix = cache_dir()?.join(format!("{name}-{version}"));
    if !prefix.join("bin").join(name).exists() {
        cargo()
            .args(["install", &format!("{name}@{version}"), "--locked", "--debug", "--root"])
            .arg(&prefix)
            .envs(variables.iter().copied())
            .run()?;
    }
    Ok(prefix.join("bin"))
}

/// Adds a component, such as `rust-src`, to the Rust toolchain in use.
pub(crate) fn rust_component(name: &str) -> Result<()> {
    Command::new("rustup").args(["--quiet", "component", "add", name]).run()
}
