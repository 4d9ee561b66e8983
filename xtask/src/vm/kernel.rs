//! The kernels of Debian's that the guests boot.

use std::fmt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::arch::Arch;
use crate::debian::Suite;
use crate::install;
use crate::shell::Run;

/// Debian keeps only its latest kernels of this series. They preempt lazily, and inside a tracepoint too.
const NEWEST: &str = "7";
const OLDEST: &str = "6.1";
/// After a series, this asks for the kernel with pages of 16 KiB. Debian has none with larger ones.
const LARGE_PAGES: &str = "-16k";

#[derive(Clone)]
pub(crate) struct Kernel {
    arch: Arch,
    series: String,
    has_large_pages: bool,
}

impl Kernel {
    /// The newest kernel with a `name` such as `6.12` or `7-16k`.
    pub(crate) fn new(arch: Arch, name: &str) -> Self {
        let series = name.trim_end_matches(LARGE_PAGES).to_owned();
        Self { arch, has_large_pages: series != name, series }
    }

    pub(crate) fn arch(&self) -> Arch {
        self.arch
    }

    pub(crate) fn is_oldest(&self) -> bool {
        self.series == OLDEST
    }

    pub(super) fn preemption(&self) -> &'static str {
        if self.series == NEWEST { "lazy" } else { "full" }
    }

    /// The processor that QEMU emulates. On arm64, the oldest kernel gets that of Graviton 2, and the others
    /// one with pointer authentication, BTI and SVE. QEMU's own way to sign pointers is far faster than Arm's.
    pub(super) fn processor(&self) -> &'static str {
        match self.arch {
            Arch::Amd64 => "max",
            Arch::Arm64 if self.is_oldest() => "neoverse-n1",
            Arch::Arm64 => "max,pauth-impdef=on,sve256=on",
        }
    }

    /// The directory into which its packages have been unpacked.
    pub(crate) fn files(&self) -> Result<PathBuf> {
        let Self { arch, ref series, has_large_pages } = *self;
        let newest = |listing: &str| {
            let numbers = |name: &&str| -> Vec<u32> {
                name.split(|c: char| !c.is_ascii_digit()).flat_map(str::parse).collect()
            };
            let package =
                listing.lines().filter_map(|line| line.split(' ').next()).max_by_key(numbers);
            package.map(str::to_owned).with_context(|| format!("Debian has no {self}"))
        };
        let flavour = match has_large_pages {
            true => format!("{}{LARGE_PAGES}", arch.debian()),
            false => format!("cloud-{}", arch.debian()),
        };
        let pattern =
            |kind| format!(r"^linux-{kind}-{}\.[0-9].*-{flavour}$", series.replace('.', r"\."));
        let is_own = arch == Arch::HOST && !has_large_pages;
        let name =
            if is_own { format!("linux-{series}") } else { format!("linux-{series}-{flavour}") };
        let (suite, kind) = match &**series {
            NEWEST => ("trixie-backports", "binary"),
            // The system's own sources have the fixes for security too.
            _ if is_own => {
                let mut search = Command::new("apt-cache");
                search.args(["search", "--names-only", &pattern("image")]);
                return install::unpacked_package(&name, || newest(&search.read()?));
            }
            OLDEST => ("bookworm", "image"),
            _ => ("trixie", "image"),
        };
        Suite { name: suite, arch }.packages(&name, &pattern(kind), |listing| {
            // An `image` holds the modules too, and a `binary` has them in a package beside it.
            let kernel = newest(listing)?;
            let modules =
                kernel.strip_prefix("linux-binary").map(|it| format!("linux-modules{it}"));
            Ok([kernel].into_iter().chain(modules).collect())
        })
    }

    /// Older packages have the kernel in `boot`, and newer ones beside its modules.
    pub(super) fn image(&self) -> Result<PathBuf> {
        let mut find = Command::new("find");
        let found = find.arg(self.files()?).args(["-type", "f", "-name", "vmlinuz*"]).read()?;
        Ok(found.lines().next().context("the package holds no kernel")?.into())
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pages = if self.has_large_pages { " with pages of 16 KiB" } else { "" };
        write!(f, "Linux {} for {}{pages}", self.series, self.arch.debian())
    }
}
