//! The tests and the lints.

use std::collections::BTreeMap;
use std::env;
use std::path::PathBuf;

use anyhow::Result;

use crate::arch::Arch;
use crate::debian::Suite;
use crate::shell::{Run, cargo, is_root, target_dir};
use crate::{cross_test, ebpf, install, programs, vm};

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
    ("sysroot_linux-PLATFORM=2.17", "glibc_2_17"),
    ("sysroot_linux-PLATFORM=2.28", "glibc_2_28"),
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
/// These tests need jemalloc's profiler, which Debian leaves out on arm64.
const OF_JEMALLOCS_PROFILER: [&str; 4] = [
    "dumps::a_report_that_needs",
    "dumps::an_export_reads_back",
    "dumps::jemallocs_samples",
    "dumps::the_allocators_caller",
];
const RUST_PROGRAMS: [&str; 2] = ["--manifest-path", "tests/programs/rust/Cargo.toml"];

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The processor to test on. The other one than this machine's is emulated
    #[arg(long, value_enum, default_value_t = Arch::HOST)]
    arch: Arch,
    /// Where to run: on the host's kernel, and on Debian's under QEMU [default: host, or for the other
    /// processor 6.1,7,7-16k]
    #[arg(long, value_name = "host|6.1|6.12|7|7-16k", value_delimiter = ',')]
    kernels: Vec<String>,
    #[command(flatten)]
    cross: cross_test::Options,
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
    "however_many_blocks",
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
        arch: Arch::HOST,
        kernels: Vec::new(),
        cross: cross_test::Options::default(),
        slow: false,
        filters: vec![suite.to_owned(), "--nocapture".to_owned()],
    })
}

pub(crate) fn run(options: &Options) -> Result<()> {
    if options.arch != Arch::HOST {
        return cross_test::run(
            options.arch,
            &options.kernels,
            &options.cross,
            options.slow,
            &options.filters,
        );
    }
    install::debian_packages(&[programs::PACKAGES, PACKAGES].concat())?;
    programs::build(&[])?;
    for service in ["prometheus", "nginx"] {
        programs::link(&install::unpacked_package(service, || Ok(service.to_owned()))?)?;
    }
    for suite in GLIBC_SUITES.into_iter().chain(options.slow.then_some(SLOW_GLIBC_SUITE)) {
        let choose = |_: &str| Ok(vec!["libc6".to_owned()]);
        programs::link(&Suite { name: suite, arch: Arch::HOST }.packages(
            &format!("libc6-{suite}"),
            "^libc6$",
            choose,
        )?)?;
    }
    let mut arguments = options.filters.clone();
    arguments.extend(["--skip", "slow::"].into_iter().filter(|_| !options.slow).map(str::to_owned));
    for suite in
        APART.into_iter().filter(|suite| !options.filters.iter().any(|filter| filter == suite))
    {
        arguments.extend(["--skip", suite].map(str::to_owned));
    }
    if Arch::HOST == Arch::Arm64 {
        eprintln!("SKIPPING the tests that need jemalloc's profiler: Debian has none for arm64");
        arguments
            .extend(OF_JEMALLOCS_PROFILER.iter().flat_map(|it| ["--skip", it].map(str::to_owned)));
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

    let host = ["host".to_owned()];
    for kernel in if options.kernels.is_empty() { &host } else { &options.kernels[..] } {
        if kernel == "host" {
            let mut test = cargo();
            if !is_root() {
                test.env(Arch::HOST.cargo_setting("RUNNER"), "sudo");
            }
            // Many of the tests wait for time to pass.
            let threads =
                format!("--test-threads={}", 2 * std::thread::available_parallelism()?.get());
            test.args(["test", "--workspace", "--tests", "--no-fail-fast", "--", &threads])
                .args(&arguments)
                .run()?;
        } else {
            let kernel = vm::Kernel::new(Arch::HOST, kernel);
            let variants = VARIANTS
                .iter()
                .filter(|_| !options.slow)
                .flat_map(|word| ["--skip", word].map(str::to_owned));
            let is_short = options.filters.is_empty() && !options.slow;
            let tier =
                SHORT_TIER.iter().chain(ALSO_ON_OLDEST.iter().filter(|_| kernel.is_oldest()));
            let filters = tier.filter(|_| is_short).map(|&it| it.to_owned());
            let arguments: Vec<_> = filters.chain(arguments.clone()).chain(variants).collect();
            run_in_guest(kernel, &arguments)?;
        }
    }
    Ok(())
}

fn run_in_guest(kernel: vm::Kernel, arguments: &[String]) -> Result<()> {
    vm::install_emulator(Arch::HOST)?;
    let (root, tests) = (tempfile::tempdir()?, &executables(Arch::HOST, &["--tests"])?["kernel"]);
    vm::copy_host_files(tests, root.path())?;
    let guest = vm::Guest {
        kernel,
        root: root.path().into(),
        daemon: target_dir().join("debug/memtraced"),
    };
    guest.run(&[vm::test_line(tests, arguments), vm::hardening_line(tests, arguments)])
}

/// Builds the programs for a processor, and the tests that these `options` of cargo choose. Returns each
/// executable of tests, by the name of its target.
pub(crate) fn executables(arch: Arch, options: &[&str]) -> Result<BTreeMap<String, PathBuf>> {
    let mut build = arch.cargo("build")?;
    build.args(["--workspace", "--bins", "--message-format=json-render-diagnostics"]).args(options);
    let executable = |line: &str| {
        let message: serde_json::Value = serde_json::from_str(line).ok()?;
        let (name, path) = (message["target"]["name"].as_str()?, message["executable"].as_str()?);
        (message["profile"]["test"] == true).then(|| (name.to_owned(), path.into()))
    };
    Ok(build.read()?.lines().filter_map(executable).collect())
}

fn install_tool(package: &str) -> Result<()> {
    // conda-forge puts the processor in the names of its builds of glibc.
    let platform = if Arch::HOST == Arch::Amd64 { "64" } else { Arch::HOST.gnu() };
    let prefix = install::conda_package(&package.replace("PLATFORM", platform))?;
    if package == "python=3.13" {
        programs::link(&install::wheels("site-packages", &prefix.join("bin/python3"), WHEELS)?)?;
    }
    programs::link(&prefix)
}

pub(crate) fn lint() -> Result<()> {
    let deny = ["--all-targets", "--locked", "--", "-D", "warnings"];
    cargo().args(["fmt", "--all", "--check"]).run()?;
    cargo().args(["fmt", "--check"]).args(RUST_PROGRAMS).run()?;
    cargo().args(["check", "--workspace", "--locked"]).run()?;
    cargo().args(["clippy", "--workspace"]).args(deny).run()?;
    Arch::HOST.other().cargo("clippy")?.arg("--workspace").args(deny).run()?;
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
