//! Runs the kernel tests on one of Debian's kernels, under QEMU, from an initramfs.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::install;
use crate::shell::{Run, target_dir};

pub(crate) const PACKAGES: &[&str] = &["busybox-static", "cpio", "qemu-system-x86"];
const PASSED: &str = "the tests passed in the guest";
/// Loaded by name, so that `ldd` does not list them.
const LOADED_LATER: [&str; 4] = [
    "/lib/ld-musl-x86_64.so.1",
    "/lib/x86_64-linux-gnu/libgcc_s.so.1",
    "/usr/bin/nsenter",
    "/usr/bin/unshare",
];

pub(crate) fn run_tests(series: &str, tests: &Path, arguments: &[String]) -> Result<()> {
    install::debian_packages(PACKAGES)?;
    let kernel = kernel(series)?;
    let scratch = tempfile::tempdir()?;
    let initramfs = initramfs(scratch.path(), tests, arguments)?;
    eprintln!("Running the kernel tests on Linux {series}");
    let mut qemu = Command::new("timeout")
        .args([
            "30m",
            "qemu-system-x86_64",
            "-accel",
            "tcg",
            "-cpu",
            "max",
            "-smp",
            "2",
            "-m",
            "3072",
        ])
        .args(["-nodefaults", "-display", "none", "-serial", "stdio", "-no-reboot"])
        .args(["-append", "console=ttyS0 loglevel=3 panic=-1 preempt=full mitigations=off"])
        .args([Path::new("-kernel"), &kernel, Path::new("-initrd"), &initramfs])
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .spawn()?;
    let mut has_passed = false;
    for line in BufReader::new(qemu.stdout.take().context("no console")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
        has_passed |= line == PASSED;
        println!("{line}");
    }
    qemu.wait()?;
    ensure!(has_passed, "the tests failed on Linux {series}");
    Ok(())
}

/// The files of the newest of Debian's cloud kernels in a series.
pub(crate) fn kernel_package(series: &str) -> Result<PathBuf> {
    install::unpacked_package(&format!("linux-{series}"), || {
        let pattern = format!(r"^linux-image-{}\.[0-9].*-cloud-amd64$", series.replace('.', r"\."));
        let listing =
            Command::new("apt-cache").args(["search", "--names-only", &pattern]).read()?;
        let numbers = |name: &&str| -> Vec<u32> {
            name.split(|c: char| !c.is_ascii_digit()).flat_map(str::parse).collect()
        };
        let package = listing.lines().filter_map(|line| line.split(' ').next()).max_by_key(numbers);
        Ok(package
            .with_context(|| format!("Debian has no cloud kernel of the series {series}"))?
            .to_owned())
    })
}

fn kernel(series: &str) -> Result<PathBuf> {
    let mut files = fs::read_dir(kernel_package(series)?.join("boot"))?.flatten();
    let kernel = files.find(|file| file.file_name().to_string_lossy().starts_with("vmlinuz"));
    Ok(kernel.context("the package holds no kernel")?.path())
}

/// Every file keeps the path that it has here, so the tests find it as they do on the host.
fn initramfs(scratch: &Path, tests: &Path, arguments: &[String]) -> Result<PathBuf> {
    let mut files: BTreeSet<PathBuf> = LOADED_LATER.map(PathBuf::from).into();
    files.extend(["memtrace", "memtraced"].map(|name| target_dir().join("debug").join(name)));
    files.extend([tests.to_owned(), "/bin/busybox".into()]);
    let programs = fs::read_dir(target_dir().join("programs"))?.flatten().map(|entry| entry.path());
    files.extend(
        programs.filter(|path| path.is_file() && path.extension().is_none_or(|kind| kind == "so")),
    );
    let libraries = Command::new("ldd").args(&files).stderr(Stdio::null()).output()?.stdout;
    let libraries = String::from_utf8_lossy(&libraries);
    files.extend(
        libraries
            .split_whitespace()
            .filter(|word| word.starts_with('/') && !word.ends_with(':'))
            .map(PathBuf::from),
    );

    let root = scratch.join("root");
    for file in &files {
        let copy = root.join(file.strip_prefix("/")?);
        fs::create_dir_all(copy.parent().context("a file with no directory")?)?;
        fs::copy(file, copy).with_context(|| format!("cannot copy {}", file.display()))?;
    }
    let init = format!(
        "#!/bin/busybox sh
        /bin/busybox --install -s /bin
        export PATH=/usr/bin:/bin
        mkdir -p /proc /sys /dev /tmp
        mount -t proc proc /proc; mount -t sysfs sysfs /sys; mount -t devtmpfs dev /dev
        mount -t cgroup2 cgroup /sys/fs/cgroup
         echo +memory > /sys/fs/cgroup/cgroup.subtree_control
        uname -rv
        '{}' --color never {} && echo {PASSED}
        reboot -f\n",
        tests.display(),
        arguments.join(" ")
    );
    fs::write(root.join("init"), init)?;
    fs::set_permissions(root.join("init"), fs::Permissions::from_mode(0o755))?;
    let archive = scratch.join("initramfs");
    Command::new("sh")
        .args(["-c", "find . | cpio --quiet -o -H newc"])
        .current_dir(&root)
        .stdout(File::create(&archive)?)
        .run()?;
    Ok(archive)
}
