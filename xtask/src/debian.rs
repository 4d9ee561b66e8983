//! Packages of any release of Debian and for any processor. The system's own sources are left alone.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::arch::Arch;
use crate::install;
use crate::shell::Run;

/// Unpacks every package that has been downloaded into `root`, as Debian lays a system out. Links are made
/// relative, so that a linker on this machine can follow them. The parts of GCC are left out, since this
/// machine's compiler would take them for its own.
const UNPACK: &str = r#"set -e
    mkdir -p root/usr/bin root/usr/sbin root/usr/lib
    for top in bin sbin lib; do ln -s usr/$top root/$top; done
    for package in archives/*.deb; do
        dpkg-deb --fsys-tarfile "$package" | tar -x -C root --keep-directory-symlink \
            --exclude=./usr/share/doc --exclude=./usr/share/man --exclude=./usr/share/locale \
            --exclude=cc1 --exclude=collect2 --exclude='*lto[-_1]*'
    done
    find root -type l -lname '/*' | while read -r link; do
        ln -sfnr "root$(readlink "$link")" "$link"
    done"#;

/// One suite of the archive, such as `trixie`, for one processor.
#[derive(Clone, Copy)]
pub(crate) struct Suite {
    pub(crate) name: &'static str,
    pub(crate) arch: Arch,
}

impl Suite {
    /// Unpacks under `name` the packages that `choose` picks, from a listing of those that match `pattern`.
    pub(crate) fn packages(
        self,
        name: &str,
        pattern: &str,
        choose: impl FnOnce(&str) -> Result<Vec<String>>,
    ) -> Result<PathBuf> {
        install::unpacked(name, |scratch| {
            self.update(scratch)?;
            let listing =
                self.apt("apt-cache", scratch).args(["search", "--names-only", pattern]).read()?;
            self.apt("apt-get", scratch).args(["download", "-qq"]).args(choose(&listing)?).run()
        })
    }

    /// Returns a directory with the files of these packages, and of all that they depend on. None of their
    /// scripts is run.
    pub(crate) fn root(self, packages: &[&str]) -> Result<PathBuf> {
        let mut digest = DefaultHasher::new();
        packages.hash(&mut digest);
        let name = format!("{}-{}-{:08x}", self.name, self.arch.debian(), digest.finish() as u32);
        let root = install::cache_dir()?.join(name);
        if !root.exists() {
            fs::create_dir_all(install::cache_dir()?)?;
            let scratch = tempfile::tempdir_in(install::cache_dir()?)?;
            self.update(scratch.path())?;
            let download = ["install", "-qq", "--download-only", "--no-install-recommends"];
            self.apt("apt-get", scratch.path()).args(download).args(packages).run()?;
            Command::new("sh").args(["-c", UNPACK]).current_dir(&scratch).run()?;
            fs::rename(scratch.path().join("root"), &root)?;
        }
        Ok(root)
    }

    /// Sets up an apt of its own in `scratch`.
    fn update(self, scratch: &Path) -> Result<()> {
        fs::create_dir_all(scratch.join("lists/partial"))?;
        fs::create_dir_all(scratch.join("archives/partial"))?;
        let source = format!(
            "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] \
             http://deb.debian.org/debian {} main",
            self.name
        );
        fs::write(scratch.join("sources.list"), source)?;
        // apt would not download a package that is installed in a newer version.
        fs::write(scratch.join("status"), "")?;
        self.apt("apt-get", scratch).args(["update", "-qq"]).run()
    }

    fn apt(self, program: &str, scratch: &Path) -> Command {
        let mut apt = Command::new(program);
        for (key, entry) in [
            ("State::lists", "lists"),
            ("State::status", "status"),
            ("Cache", "."),
            ("Etc::SourceList", "sources.list"),
            ("Etc::SourceParts", "none"),
        ] {
            apt.arg(format!("-oDir::{key}={}", scratch.join(entry).display()));
        }
        for key in ["Architecture", "Architectures"] {
            apt.arg(format!("-oAPT::{key}={}", self.arch.debian()));
        }
        apt.args(["-oAPT::Sandbox::User=root", "-oDebug::NoLocking=1"]).current_dir(scratch);
        apt
    }
}
