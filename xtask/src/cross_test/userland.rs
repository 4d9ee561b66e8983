//! A release of Debian for the other processor, and the test programs as that release would build them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use tempfile::TempDir;

use super::tiers::SHORT_PROGRAMS;
use crate::arch::Arch;
use crate::debian::Suite;
use crate::shell::{Run, root, target_dir};
use crate::{install, programs};

/// The guest has memtrace here. The tests find it, and their programs, as they do under `target`.
pub(super) const BINARIES: &str = "/work/debug";
const PROGRAMS: &str = "work/programs";

/// The short tier needs only these.
const BASIC_PACKAGES: &[&str] =
    &["busybox-static", "libjemalloc-dev", "libssl-dev", "musl-dev", "util-linux"];
const OTHER_PACKAGES: &[&str] = &[
    "libapr1-dev",
    "libboost-context-dev",
    "libgoogle-perftools-dev",
    "libmimalloc-dev",
    "libprotobuf-dev",
    "python3",
    "zlib1g-dev",
];
/// A guest has no use for these parts of the packages, which would only slow its start.
const NOT_IN_GUEST: &str =
    "rm -rf usr/include usr/lib/gcc usr/lib/*/gconv usr/lib/*/perl* usr/share/perl*
    find usr/lib -name '*.a' -delete";

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Release {
    #[value(name = "12")]
    Bookworm,
    #[value(name = "13")]
    Trixie,
}

struct Facts {
    suite: &'static str,
    gcc: &'static str,
    java: &'static str,
    python: &'static str,
}

impl Release {
    fn facts(self) -> Facts {
        match self {
            Self::Bookworm => Facts { suite: "bookworm", gcc: "12", java: "17", python: "3.11" },
            Self::Trixie => Facts { suite: "trixie", gcc: "14", java: "25", python: "3.13" },
        }
    }
}

pub(super) fn tests_in_guest(name: &str) -> PathBuf {
    Path::new(BINARIES).join("tests").join(name)
}

pub(super) struct Userland {
    arch: Arch,
    release: Release,
    is_short: bool,
    root: PathBuf,
}

impl Userland {
    pub(super) fn new(arch: Arch, release: Release, is_short: bool) -> Result<Self> {
        let Facts { suite, gcc, java, python } = release.facts();
        let [library, java, python] = [
            format!("libstdc++-{gcc}-dev"),
            format!("openjdk-{java}-jre-headless"),
            format!("libpython{python}"),
        ];
        let mut packages = [BASIC_PACKAGES, &[&library]].concat();
        if !is_short {
            packages.extend([OTHER_PACKAGES, &[&java, &python]].concat());
        }
        Ok(Self { arch, release, is_short, root: Suite { name: suite, arch }.root(&packages)? })
    }

    /// The directory with the files of the packages.
    pub(super) fn root(&self) -> &Path {
        &self.root
    }

    /// Returns the root of a guest that has the packages, the programs, memtrace, and these named `tests`.
    pub(super) fn lay_out(&self, tests: &[(&str, &Path)]) -> Result<TempDir> {
        let (programs, guest) = (self.build_programs()?, tempfile::tempdir_in(target_dir())?);
        let inside = |path: &Path| guest.path().join(path.trim_prefix("/"));
        let copy = |from: &Path, to: &Path| Command::new("cp").arg("-aT").args([from, to]).run();
        copy(&self.root, guest.path())?;
        Command::new("sh").args(["-c", NOT_IN_GUEST]).current_dir(&guest).run()?;

        fs::create_dir_all(inside(&tests_in_guest("")))?;
        let built = self.arch.target_dir().join("debug");
        let binaries =
            ["memtrace", "memtraced"].map(|it| (built.join(it), Path::new(BINARIES).join(it)));
        let tests = tests.iter().map(|&(name, file)| (file.to_owned(), tests_in_guest(name)));
        for (from, to) in binaries.into_iter().chain(tests) {
            Command::new(self.arch.tool("strip"))
                .args(["--strip-debug", "-o"])
                .args([inside(&to), from])
                .run()?;
        }

        let in_guest = guest.path().join(PROGRAMS);
        copy(&programs, &in_guest)?;
        Command::new("sh").args(["-c", "rm -f *.a root source"]).current_dir(&in_guest).run()?;
        copy(&programs.join("source/."), &in_guest.join("source"))?;
        let released = root().join("tests/released");
        fs::create_dir_all(inside(&released))?;
        copy(&released, &inside(&released))?;
        let java = self.release.facts().java;
        let jdk = format!("/usr/lib/jvm/java-{java}-openjdk-{}", self.arch.debian());
        programs::replace_link(jdk.as_ref(), &in_guest.join(format!("openjdk-{java}")))?;
        Ok(guest)
    }

    /// Returns their directory. The compiler is Debian 12's in any case, but it links with the release's own
    /// start files and libraries.
    fn build_programs(&self) -> Result<PathBuf> {
        let (Facts { suite, gcc, python, .. }, arch) = (self.release.facts(), self.arch);
        let out = arch
            .target_dir()
            .join(format!("programs-{suite}{}", if self.is_short { "-short" } else { "" }));
        let mut make = programs::make(&out)?;
        // Make cannot take a path that has spaces, so it finds the packages through a link.
        programs::replace_link(&self.root, &out.join("root"))?;
        make.args([
            format!("ARCH={}", arch.gnu()),
            format!("GCC={gcc}"),
            format!("PYTHON={python}"),
        ]);
        // From Debian 13 on, programs for arm64 are built with BTI and pointer authentication.
        if (arch, self.release) == (Arch::Arm64, Release::Trixie) {
            make.arg("HARDENING=-mbranch-protection=standard");
        }
        if self.is_short {
            make.args(SHORT_PROGRAMS);
        } else {
            install::debian_packages(programs::PACKAGES)?;
            let go = install::conda_package("go-nocgo")?.join("bin/go");
            make.envs(arch.cargo_variables()?).env("GO", go).env("GOARCH", arch.debian());
            make.args(["all", "go-plain"]);
        }
        make.run().map(|()| out)
    }
}
