//! The packages, and a check that what is installed from them does the main job.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::arch::Arch;
use crate::shell::{Run, as_root, cargo, root, target_dir};
use crate::{demo, image};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const BINARIES: [&str; 2] = ["memtrace", "memtraced"];

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Install the last commit with `cargo install --git`, package that, and try both outside the checkout
    #[arg(long)]
    check: bool,
    /// Build only for these processors [default: both]
    #[arg(long, value_enum, value_delimiter = ',', conflicts_with = "check")]
    arch: Vec<Arch>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    if !options.check {
        let build = |arch: Arch| {
            let packages =
                ["--release", "--package", "memtrace-cli", "--package", "memtrace-daemon"];
            arch.cargo("build")?.args(packages).run()?;
            Ok((arch, arch.target_dir().join("release")))
        };
        let arches = Arch::ALL
            .into_iter()
            .filter(|arch| options.arch.is_empty() || options.arch.contains(arch));
        package(&arches.map(build).collect::<Result<Vec<_>>>()?, &target_dir().join("dist"))?;
        eprintln!("The packages are in {}.", target_dir().join("dist").display());
        return Ok(());
    }
    let scratch = tempfile::tempdir()?;
    let [source, installed, packages, system] =
        ["source", "cargo", "dist", "system"].map(|name| scratch.path().join(name));
    // Cargo cannot fetch from a shallow clone, so the commit gets a repository of its own.
    let copy = r#"mkdir "$0" && git archive HEAD | tar -x -C "$0" && cd "$0" && git init -q && git add -Af &&
        git -c user.name=check -c user.email=check@localhost commit -qm check"#;
    Command::new("sh").args(["-c", copy]).arg(&source).current_dir(root()).run()?;
    // Cargo takes a crate from git to be unchanging, and would reuse what it built of an earlier commit.
    let built = fs::read_dir(target_dir().join("install/release/build")).into_iter().flatten();
    for entry in
        built.flatten().filter(|it| it.file_name().to_string_lossy().starts_with("memtrace-"))
    {
        fs::remove_dir_all(entry.path())?;
    }
    // The build is unoptimized, since a real release build would double the time of CI. It adjusts the
    // release profile, because the other one optimizes some dependencies whatever the environment says.
    cargo()
        .args(["install", "--locked", "--git", &format!("file://{}", source.display())])
        .args(["memtrace-cli", "memtrace-daemon", "--target-dir"])
        .arg(target_dir().join("install"))
        .arg("--root")
        .arg(&installed)
        .env("CARGO_PROFILE_RELEASE_OPT_LEVEL", "0")
        .env("CARGO_PROFILE_RELEASE_CODEGEN_UNITS", "16")
        .current_dir(&scratch)
        .run()?;
    demo::show(&installed.join("bin"), &scratch.path().join("demo"))?;

    // The other processor's binaries are those that the tests use, to spare a second build.
    let other = Arch::HOST.other();
    other.cargo("build")?.args(["--workspace", "--bins", "--tests"]).run()?;
    package(
        &[(Arch::HOST, installed.join("bin")), (other, other.target_dir().join("debug"))],
        &packages,
    )?;
    install_aside(&packages.join(deb_name(Arch::HOST)), &system)?;
    demo::show(&system.join("usr/bin"), &scratch.path().join("demo"))?;
    try_emulated(other, &packages, &scratch.path().join("demo/data"))
}

fn deb_name(arch: Arch) -> String {
    format!("memtrace_{VERSION}_{}.deb", arch.debian())
}

/// Has the other processor's memtrace read this one's `history`: from its .deb, with the libraries of its image.
fn try_emulated(arch: Arch, packages: &Path, history: &Path) -> Result<()> {
    let root = tempfile::tempdir()?;
    let unpack = r#"set -e
        tar -xf "$0"
        for blob in blobs/sha256/*; do
            if tar -tf "$blob" 2>/dev/null | grep -q "$2"; then tar -xf "$blob"; fi
        done
        dpkg-deb -x "$1" .
        [ "$(dpkg-deb --field "$1" Architecture)" = "$3" ]"#;
    let files =
        [format!("memtrace-{VERSION}-image.tar"), deb_name(arch)].map(|name| packages.join(name));
    Command::new("sh")
        .args(["-c", unpack])
        .args(files)
        .args([arch.gnu(), arch.debian()])
        .current_dir(&root)
        .run()?;
    let mut top = as_root(&[], arch.user_emulator()?);
    top.arg("-L")
        .arg(root.path())
        .arg(root.path().join("usr/bin/memtrace"))
        .args(["top", "--cum", "-i"])
        .arg(history);
    ensure!(
        top.read()?.contains(demo::LEAK),
        "memtrace for {} does not name the leak",
        arch.debian()
    );
    Ok(())
}

/// Installs the package for real, and leaves this machine as it is: all that dpkg writes lands in `system`.
fn install_aside(deb: &Path, system: &Path) -> Result<()> {
    let script = r#"set -e
        trap 'chown -R --reference="$0" "$1"' EXIT
        for top in etc usr var; do
            mkdir -p "$1/$top" "$1/work/$top"
            mount -t overlay -o "lowerdir=/$top,upperdir=$1/$top,workdir=$1/work/$top" overlay "/$top"
        done
        mount -t tmpfs tmpfs /run
        dpkg --install "$0"
        getent group memtrace"#;
    as_root(&[], "unshare").args(["--mount", "sh", "-c", script]).args([deb, system]).run()
}

/// Writes a tarball and a .deb for each processor, from the directory of its binaries, and one image for all.
fn package(binaries: &[(Arch, PathBuf)], out: &Path) -> Result<()> {
    fs::create_dir_all(out)?;
    let (scratch, mut stripped) = (tempfile::tempdir()?, Vec::new());
    for (arch, directory) in binaries {
        let tree = scratch.path().join(arch.debian());
        lay_out(*arch, directory, &tree)?;
        image::tar(&tree, &out.join(format!("memtrace-{VERSION}-{}-linux.tar.gz", arch.gnu())))?;
        write_deb(*arch, &tree, &out.join(deb_name(*arch)))?;
        stripped.push((*arch, tree.join("usr/bin")));
    }
    image::write_memtrace(&stripped, &out.join(format!("memtrace-{VERSION}-image.tar")))
}

/// Puts every file of a package into `tree`.
fn lay_out(arch: Arch, binaries: &Path, tree: &Path) -> Result<()> {
    let deploy = root().join("deploy");
    let place = |path: &str| -> Result<PathBuf> {
        fs::create_dir_all(tree.join(path).parent().context("a path with no directory")?)?;
        Ok(tree.join(path))
    };
    let manuals = tree.join("usr/share/man/man1");
    fs::create_dir_all(&manuals)?;
    for (name, prefix) in BINARIES.into_iter().zip(["", "--"]) {
        let binary = place(&format!("usr/bin/{name}"))?;
        Command::new(arch.tool("strip"))
            .args(["--strip-debug", "-o"])
            .args([&binary, &binaries.join(name)])
            .run()?;
        arch.command(&binary)?.arg(format!("{prefix}manual")).arg(&manuals).run()?;
        for (shell, path) in [
            ("bash", format!("bash-completion/completions/{name}")),
            ("zsh", format!("zsh/vendor-completions/_{name}")),
            ("fish", format!("fish/vendor_completions.d/{name}.fish")),
        ] {
            let script =
                arch.command(&binary)?.args([&format!("{prefix}completions"), shell]).read()?;
            fs::write(place(&format!("usr/share/{path}"))?, script)?;
        }
    }
    Command::new("gzip").arg("-9nr").arg(&manuals).run()?;
    fs::copy(deploy.join("kubectl-memtrace"), place("usr/bin/kubectl-memtrace")?)?;
    fs::copy(deploy.join("memtraced.service"), place("usr/lib/systemd/system/memtraced.service")?)?;
    fs::copy(deploy.join("memtraced.toml"), place("etc/memtrace/memtraced.toml")?)?;
    let documents =
        ["README.md", "LICENSE-APACHE", "LICENSE-MIT", "docs"].map(|name| root().join(name));
    fs::create_dir_all(tree.join("usr/share/doc/memtrace"))?;
    Command::new("cp").arg("-r").args(documents).arg(tree.join("usr/share/doc/memtrace")).run()
}

/// Adds Debian's own files to `tree`. The cross compiler links with the same release of glibc as this machine has.
fn write_deb(arch: Arch, tree: &Path, deb: &Path) -> Result<()> {
    Command::new("cp").arg("-r").args([root().join("deploy/debian"), tree.join("DEBIAN")]).run()?;
    let libc = Command::new("getconf").arg("GNU_LIBC_VERSION").read()?;
    let control = fs::read_to_string(tree.join("DEBIAN/control"))?
        .replace("@VERSION@", VERSION)
        .replace("@ARCH@", arch.debian())
        .replace("@LIBC@", libc.trim().trim_start_matches("glibc "));
    fs::write(tree.join("DEBIAN/control"), control)?;
    Command::new("dpkg-deb")
        .args(["--root-owner-group", "-Zgzip", "--build"])
        .args([tree, deb])
        .run()
}
