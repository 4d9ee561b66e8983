//! The tests for the other processor than this machine's. The unit tests run under `qemu-user`, and the rest
//! in guests that have Debian's own libraries and programs.

mod tiers;
mod userland;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use self::userland::{Release, Userland};
use crate::arch::Arch;
use crate::shell::Run;
use crate::test;
use crate::vm::{self, Guest, Kernel};

#[derive(Default, clap::Args)]
#[group(id = "cross")]
pub(crate) struct Options {
    /// For the other processor, the releases of Debian whose libraries the guests have [default: both]
    #[arg(long, value_enum, value_delimiter = ',')]
    debian: Vec<Release>,
    /// For the other processor, run only a few tests, with one release of Debian for each kernel
    #[arg(long)]
    short: bool,
}

/// The executables whose tests need a kernel.
const IN_GUESTS: [&str; 2] = ["kernel", "host"];

pub(crate) fn run(
    arch: Arch,
    kernels: &[String],
    options: &Options,
    is_slow: bool,
    filters: &[String],
) -> Result<()> {
    ensure!(
        !kernels.iter().any(|it| it == "host"),
        "this machine's kernel is for the other processor"
    );
    let wanted: &[&str] =
        if filters.is_empty() { &["--tests"] } else { &["--test=kernel", "--test=host"] };
    let executables = test::executables(arch, wanted)?;
    if filters.is_empty() {
        run_unit_tests(arch, &executables, options.short)?;
    }
    let usual = tiers::kernels(arch, options.short);
    let mut failures = Vec::new();
    for kernel in if kernels.is_empty() { &usual } else { kernels } {
        let kernel = Kernel::new(arch, kernel);
        let usual = tiers::releases(&kernel, options.short);
        for &release in if options.debian.is_empty() { usual } else { &options.debian } {
            let tier = tiers::choose(release, options.short, is_slow, filters);
            let userland = Userland::new(arch, release, options.short)?;
            let root = userland.lay_out(&IN_GUESTS.map(|name| (name, &*executables[name])))?;
            let [of_kernel, of_host] = IN_GUESTS.map(userland::tests_in_guest);
            let mut lines = vec![vm::test_line(&of_kernel, &tier.of_kernel)];
            if !tier.of_host.is_empty() {
                lines.push(format!(
                    "MEMTRACE_TEST_PREBUILT=1 {}",
                    vm::test_line(&of_host, &tier.of_host)
                ));
            }
            lines.push(vm::hardening_line(&of_kernel, &tier.of_kernel));
            let daemon = Path::new(userland::BINARIES).join("memtraced");
            let guest = Guest { kernel: kernel.clone(), root: root.path().into(), daemon };
            failures.extend(
                guest.run(&lines).err().map(|error| format!("{error:#}, with {release:?}")),
            );
        }
    }
    ensure!(failures.is_empty(), "{}", failures.join("; "));
    Ok(())
}

/// Runs them with each size of page. Those that read libraries get Debian 12's once, and then Debian 13's.
fn run_unit_tests(
    arch: Arch,
    executables: &BTreeMap<String, PathBuf>,
    is_short: bool,
) -> Result<()> {
    for (index, page_bytes) in arch.page_sizes().iter().enumerate() {
        let release = if index == 0 { Release::Bookworm } else { Release::Trixie };
        let libraries = Userland::new(arch, release, is_short)?;
        for name in tiers::UNITS {
            eprintln!("Running the unit tests of {name}, with pages of {page_bytes} bytes");
            arch.emulate(libraries.root(), &executables[name])?
                .env("QEMU_PAGESIZE", page_bytes.to_string())
                .env("PROPTEST_CASES", "32")
                .arg("--quiet")
                .args(tiers::NOT_IN_USER_MODE.iter().flat_map(|it| ["--skip", it]))
                .run()?;
        }
    }
    Ok(())
}
