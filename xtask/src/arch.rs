//! The processors that memtrace runs on, and how to build for one on a machine with the other.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::install;
use crate::shell::{cargo, target_dir};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Arch {
    #[value(aliases = ["x86-64", "x86_64"])]
    Amd64,
    #[value(alias = "aarch64")]
    Arm64,
}

impl Arch {
    pub(crate) const ALL: [Self; 2] = [Self::Amd64, Self::Arm64];
    pub(crate) const HOST: Self =
        if cfg!(target_arch = "aarch64") { Self::Arm64 } else { Self::Amd64 };

    pub(crate) fn other(self) -> Self {
        match self {
            Self::Amd64 => Self::Arm64,
            Self::Arm64 => Self::Amd64,
        }
    }

    /// The name that Debian, Go and container images use.
    pub(crate) fn debian(self) -> &'static str {
        match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        }
    }

    /// The name that Rust, GCC, QEMU and `uname` use.
    pub(crate) fn gnu(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64",
            Self::Arm64 => "aarch64",
        }
    }

    /// The sizes that a kernel's pages may have.
    pub(crate) fn page_sizes(self) -> &'static [u64] {
        match self {
            Self::Amd64 => &[4 << 10],
            Self::Arm64 => &[4 << 10, 16 << 10, 64 << 10],
        }
    }

    pub(crate) fn rust_target(self) -> String {
        format!("{}-unknown-linux-gnu", self.gnu())
    }

    /// The name of one of the GNU tools, such as `gcc` or `strip`, for code of this processor.
    pub(crate) fn tool(self, name: &str) -> String {
        format!("{}-linux-gnu-{name}", self.gnu())
    }

    /// The variable that holds one of cargo's settings for this processor, such as `RUNNER`.
    pub(crate) fn cargo_setting(self, name: &str) -> String {
        format!("CARGO_TARGET_{}_{name}", self.rust_target().to_uppercase().replace('-', "_"))
    }

    /// Where cargo puts the directories of its profiles.
    pub(crate) fn target_dir(self) -> PathBuf {
        if self == Self::HOST { target_dir() } else { target_dir().join(self.rust_target()) }
    }

    /// Installs the compilers for this processor.
    pub(crate) fn install_compilers(self) -> Result<()> {
        let cross = format!("crossbuild-essential-{}", self.debian());
        install::debian_packages(&[if self == Self::HOST { "build-essential" } else { &cross }])
    }

    /// A command that runs a program for this processor. The other one's is emulated, with the cross compiler's
    /// libraries.
    pub(crate) fn command(self, program: &Path) -> Result<Command> {
        if self == Self::HOST {
            return Ok(Command::new(program));
        }
        self.emulate(format!("/usr/{}-linux-gnu", self.gnu()).as_ref(), program)
    }

    /// A command that emulates a program for this processor, with the libraries under `root`.
    pub(crate) fn emulate(self, root: &Path, program: &Path) -> Result<Command> {
        let mut qemu = Command::new(self.user_emulator()?);
        qemu.arg("-L").args([root, program]);
        Ok(qemu)
    }

    /// Installs the emulator that runs single programs for this processor, and returns its name.
    pub(crate) fn user_emulator(self) -> Result<String> {
        install::debian_packages(&["qemu-user"])?;
        Ok(format!("qemu-{}", self.gnu()))
    }

    /// A command of cargo that builds for this processor.
    pub(crate) fn cargo(self, subcommand: &str) -> Result<Command> {
        let mut command = cargo();
        command.arg(subcommand).envs(self.cargo_variables()?);
        Ok(command)
    }

    /// The variables that make cargo build for this processor.
    pub(crate) fn cargo_variables(self) -> Result<Vec<(String, String)>> {
        if self == Self::HOST {
            return Ok(Vec::new());
        }
        self.install_compilers()?;
        install::rust_component(&format!("rust-std-{}", self.rust_target()))?;
        Ok(vec![
            ("CARGO_BUILD_TARGET".to_owned(), self.rust_target()),
            (self.cargo_setting("LINKER"), self.tool("gcc")),
        ])
    }
}
