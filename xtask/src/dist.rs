//! The packages, and a check that what is installed from them does the main job.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::shell::{Run, as_root, cargo, root, target_dir};
use crate::{demo, image, programs};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const BINARIES: [&str; 2] = ["memtrace", "memtraced"];

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Install the last commit with `cargo install --git`, package that, and try both outside the checkout
    #[arg(long)]
    check: bool,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    if !options.check {
        package(&programs::build_release()?, &target_dir().join("dist"))?;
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
    let built =
        fs::read_dir(target_dir().join("install/release/.fingerprint")).into_iter().flatten();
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

    let deb = package(&installed.join("bin"), &packages)?;
    install_aside(&deb, &system)?;
    demo::show(&system.join("usr/bin"), &scratch.path().join("demo"))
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

/// Returns the path of the .deb.
fn package(binaries: &Path, out: &Path) -> Result<PathBuf> {
    fs::create_dir_all(out)?;
    let scratch = tempfile::tempdir()?;
    let (tree, deploy) = (scratch.path().join("tree"), root().join("deploy"));
    let place = |path: &str| -> Result<PathBuf> {
        fs::create_dir_all(tree.join(path).parent().context("a path with no directory")?)?;
        Ok(tree.join(path))
    };
    let manuals = tree.join("usr/share/man/man1");
    fs::create_dir_all(&manuals)?;
    for (name, prefix) in BINARIES.into_iter().zip(["", "--"]) {
        let binary = place(&format!("usr/bin/{name}"))?;
        Command::new("strip")
            .args(["--strip-debug", "-o"])
            .args([&binary, &binaries.join(name)])
            .run()?;
        Command::new(&binary).arg(format!("{prefix}manual")).arg(&manuals).run()?;
        for (shell, path) in [
            ("bash", format!("bash-completion/completions/{name}")),
            ("zsh", format!("zsh/vendor-completions/_{name}")),
            ("fish", format!("fish/vendor_completions.d/{name}.fish")),
        ] {
            let script =
                Command::new(&binary).args([&format!("{prefix}completions"), shell]).read()?;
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
    Command::new("cp").arg("-r").args(documents).arg(tree.join("usr/share/doc/memtrace")).run()?;

    image::tar(&tree, &out.join(format!("memtrace-{VERSION}-x86_64-linux.tar.gz")))?;
    image::write_memtrace(
        &tree.join("usr/bin"),
        &out.join(format!("memtrace-{VERSION}-image.tar")),
    )?;

    Command::new("cp").arg("-r").args([deploy.join("debian"), tree.join("DEBIAN")]).run()?;
    let libc = Command::new("getconf").arg("GNU_LIBC_VERSION").read()?;
    let control = fs::read_to_string(tree.join("DEBIAN/control"))?.replace("@VERSION@", VERSION);
    fs::write(
        tree.join("DEBIAN/control"),
        control.replace("@LIBC@", libc.trim().trim_start_matches("glibc ")),
    )?;
    let deb = out.join(format!("memtrace_{VERSION}_amd64.deb"));
    Command::new("dpkg-deb")
        .args(["--root-owner-group", "-Zgzip", "--build"])
        .args([&tree, &deb])
        .run()?;
    Ok(deb)
}
