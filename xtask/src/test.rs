//! The tests and the lints.

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::shell::{Run, cargo, is_root};
use crate::{ebpf, install, programs, vm};

/// The programs that `tests/tests/host` drives.
const PACKAGES: &[&str] = &[
    "chromium-driver",
    "clang",
    "containerd",
    "debuginfod",
    "dwz",
    "firefox-esr",
    "fonts-dejavu-core",
    "google-perftools",
    "iproute2",
    "libc6-dbg",
    "llvm",
    "libtbbmalloc2",
    "nodejs",
    "openssl",
    "perl",
    "python3",
    "redis-server",
    "runc",
    "socat",
    "sqlite3",
    "systemd",
    "tmux",
    "valgrind",
];
/// Those that come from conda-forge, each with the words in the names of the tests that need it.
const TOOLS: &[(&str, &str)] = &[
    ("etcd", "kubernetes::"),
    ("kubernetes-client=1.34", "kubernetes::"),
    ("kubernetes-helm", "kubernetes::"),
    ("kubernetes-server=1.34", "kubernetes::"),
    ("duckdb-cli", "duckdb"),
    ("mimalloc=3", "mimalloc_3"),
    ("python=3.13", "python_3_13"),
    ("redis-server=8", "redis_8"),
    ("sysroot_linux-64=2.17", "glibc_2_17"),
    ("sysroot_linux-64=2.28", "glibc_2_28"),
    ("postgresql", "postgresql"),
    ("go-nocgo", "go_pprof go::"),
    ("geckodriver", "firefox"),
    ("grpcurl", "grpcurl"),
    ("openjdk=8", "jdk_8"),
    ("openjdk=25", "jdk_25"),
];
const SLOW_TOOLS: &[(&str, &str)] = &[
    ("openjdk=11", "jdk_11"),
    ("openjdk=21", "jdk_21"),
    ("mongodb=8", "mongodb"),
    ("pymongo", "mongodb"),
    ("python=3.8", "python_3_8"),
    ("python=3.9", "python_3_9"),
    ("python=3.10", "python_3_10"),
    ("python=3.12", "python_3_12"),
    ("python=3.14", "python_3_14"),
    ("python=3.15", "python_3_15"),
    ("python-freethreading=3.13", "free_threaded_3_13"),
    ("python-freethreading=3.14", "free_threaded_3_14"),
    ("go-nocgo=1.21", "go_1_21 position_independent"),
    ("go-nocgo=1.22", "go_1_22"),
    ("go-nocgo=1.23", "go_1_23"),
    ("go-nocgo=1.24", "go_1_24"),
    ("go-nocgo=1.25", "go_1_25"),
];
/// These come from PyPI, for conda-forge's Python 3.13. That release of ujson has two leaks.
const WHEELS: &[&str] = &[
    "flask==3.1.3",
    "greenlet==3.5.6",
    "gunicorn==27.0.1",
    "lxml==6.2.1",
    "numpy==2.4.6",
    "ujson==5.10.0",
];
/// The releases of Debian whose glibc the census is tested on, beside the host's.
const GLIBC_SUITES: [&str; 2] = ["trixie", "forky"];
const SLOW_GLIBC_SUITE: &str = "bullseye";
const RUST_PROGRAMS: [&str; 2] = ["--manifest-path", "tests/programs/rust/Cargo.toml"];

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Where to run: on the host's kernel, and on Debian's under QEMU
    #[arg(long, value_name = "host|6.1|6.12|7", value_delimiter = ',', default_value = "host")]
    kernels: Vec<String>,
    /// Add the slow suites
    #[arg(long)]
    slow: bool,
    /// Only the tests whose names hold one of these
    filters: Vec<String>,
}

/// More allocators, other ways of linking them, and the arithmetic of sampling. They ask nothing more of a
/// kernel than the rest do, so under emulation only `--slow` runs them.
const VARIANTS: &[&str] = &[
    "_static",
    "_prefixed",
    "_preloaded",
    "rust_",
    "mimalloc",
    "heap_jemalloc",
    "heap_tcmalloc",
    "each_allocator",
    "through_musl",
    "children_can_be_left",
    "no_thread_is_borrowed",
    "no_room_for_a_gate",
    "can_adopt",
    "moves_its_code",
    "sampling::an_estimate",
    "sampling::auto_",
    "sampling::exact_",
    "sampling::through_",
];
/// Emulation is slow, so unless a filter or `--slow` asks for more, a guest runs only these tests. They cover
/// the probes, the hooks for mappings, also when preempted, writing to code, and version 2 of cgroups.
const SHORT_TIER: &[&str] = &["heap_glibc", "mappings::", "before_the_move", "parts_add_up"];
/// The oldest guest differs most from the host, so its short tier has these too.
const ALSO_ON_OLDEST: &[&str] = &[
    "cpu::",
    "rets_serve_where",
    "preforking",
    "exec_ends",
    "into_a_cgroup",
    "through_glibc",
    "python::",
];
/// The suites that have tasks of their own.
const APART: [&str; 2] = [NODE, SOAK];
pub(crate) const SOAK: &str = "soak::";
pub(crate) const NODE: &str = "kubernetes::node::";

/// Runs one of those.
pub(crate) fn run_apart(suite: &str) -> Result<()> {
    run(&Options {
        kernels: vec!["host".to_owned()],
        slow: false,
        filters: vec![suite.to_owned(), "--nocapture".to_owned()],
    })
}

pub(crate) fn run(options: &Options) -> Result<()> {
    install::debian_packages(&[programs::PACKAGES, PACKAGES].concat())?;
    programs::build(&[])?;
    for service in ["prometheus", "nginx"] {
        programs::link(&install::unpacked_package(service, || Ok(service.to_owned()))?)?;
    }
    for suite in GLIBC_SUITES.into_iter().chain(options.slow.then_some(SLOW_GLIBC_SUITE)) {
        let choose = |_: &str| Ok("libc6".to_owned());
        programs::link(&install::package_of(suite, &format!("libc6-{suite}"), "^libc6$", choose)?)?;
    }
    let mut arguments = options.filters.clone();
    arguments.extend(["--skip", "slow::"].into_iter().filter(|_| !options.slow).map(str::to_owned));
    for suite in
        APART.into_iter().filter(|suite| !options.filters.iter().any(|filter| filter == suite))
    {
        arguments.extend(["--skip", suite].map(str::to_owned));
    }
    let slow_tools = SLOW_TOOLS.iter().filter(|_| options.slow);
    for &(package, tests) in TOOLS.iter().chain(slow_tools) {
        match install_tool(package) {
            Ok(()) => {}
            Err(error) if env::var_os("CI").is_none() => {
                eprintln!("SKIPPING the tests that need {package}: {error:#}");
                arguments
                    .extend(tests.split(' ').flat_map(|word| ["--skip", word]).map(str::to_owned));
            }
            Err(error) => return Err(error),
        }
    }
    cargo().args(["build", "--workspace", "--bins", "--tests"]).run()?;

    for kernel in &options.kernels {
        if kernel == "host" {
            let mut test = cargo();
            if !is_root() {
                test.env("CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER", "sudo");
            }
            // Many of the tests wait for time to pass.
            let threads =
                format!("--test-threads={}", 2 * std::thread::available_parallelism()?.get());
            test.args(["test", "--workspace", "--tests", "--no-fail-fast", "--", &threads])
                .args(&arguments)
                .run()?;
        } else {
            let variants = VARIANTS
                .iter()
                .filter(|_| !options.slow)
                .flat_map(|word| ["--skip", word].map(str::to_owned));
            let is_short = options.filters.is_empty() && !options.slow;
            let tier =
                SHORT_TIER.iter().chain(ALSO_ON_OLDEST.iter().filter(|_| kernel == vm::OLDEST));
            let filters = tier.filter(|_| is_short).map(|&it| it.to_owned());
            let arguments: Vec<_> = filters.chain(arguments.clone()).chain(variants).collect();
            vm::run_tests(kernel, &kernel_tests()?, &arguments)?;
        }
    }
    Ok(())
}

fn install_tool(package: &str) -> Result<()> {
    let prefix = install::conda_package(package, &[])?;
    if package == "python=3.13" {
        programs::link(&install::wheels("site-packages", &prefix.join("bin/python3"), WHEELS)?)?;
    }
    programs::link(&prefix)
}

/// The executable of the tests that run on every kernel.
fn kernel_tests() -> Result<PathBuf> {
    let messages = cargo()
        .args(["build", "--quiet", "--workspace", "--bins", "--tests", "--message-format=json"])
        .read()?;
    let mut messages =
        messages.lines().filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
    let artifact = messages
        .find(|message| message["target"]["name"] == "kernel" && message["executable"].is_string());
    artifact
        .and_then(|artifact| Some(artifact["executable"].as_str()?.into()))
        .context("the kernel tests were not built")
}

pub(crate) fn lint() -> Result<()> {
    let deny = ["--all-targets", "--locked", "--", "-D", "warnings"];
    cargo().args(["fmt", "--all", "--check"]).run()?;
    cargo().args(["fmt", "--check"]).args(RUST_PROGRAMS).run()?;
    cargo().args(["check", "--workspace", "--locked"]).run()?;
    cargo().args(["clippy", "--workspace"]).args(deny).run()?;
    // Sharing the programs' directory and profile spares jemalloc a second build.
    let shared = programs::rust_target_dir()?;
    cargo()
        .args(["clippy", "--release", "--target-dir"])
        .arg(shared)
        .args(RUST_PROGRAMS)
        .args(deny)
        .run()?;
    ebpf::run(&ebpf::Options { check: true })
}
