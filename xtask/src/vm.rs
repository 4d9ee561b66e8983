//! Runs the kernel tests on one of Debian's kernels, under QEMU, from an initramfs.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::install;
use crate::shell::{Run, quoted, target_dir};

pub(crate) const PACKAGES: &[&str] = &["busybox-static", "cpio", "qemu-system-x86", "xz-utils"];
/// QEMU crashes about one boot in a hundred this way, even with only busybox in the guest.
const EMULATOR_FAULT: &str = "Oops: int3";
pub(crate) const OLDEST: &str = "6.1";
/// Debian keeps only its latest kernels of this series. They preempt lazily, and inside a tracepoint too.
const NEWEST: &str = "7";
const PASSED: &str = "the tests passed in the guest";
/// Runs the tests that change the guest for good, after all others. See tests/tests/kernel/hardened.rs.
const HARDENED: &str = "MEMTRACE_TEST_GUEST=1 \"$@\" --ignored --test-threads=1";
/// Loaded by name, so that `ldd` does not list them. Python needs no more of its library to start.
const LOADED_LATER: [&str; 9] = [
    "/lib/ld-musl-x86_64.so.1",
    "/lib/x86_64-linux-gnu/libgcc_s.so.1",
    "/usr/bin/nsenter",
    "/usr/bin/taskset",
    "/usr/bin/unshare",
    "/usr/lib/python3.11/encodings/__init__.py",
    "/usr/lib/python3.11/encodings/aliases.py",
    "/usr/lib/python3.11/encodings/utf_8.py",
    "/usr/lib/python3.11/os.py",
];

pub(crate) fn run_tests(series: &str, tests: &Path, arguments: &[String]) -> Result<()> {
    install::debian_packages(PACKAGES)?;
    let kernel = kernel(series)?;
    let scratch = tempfile::tempdir()?;
    let initramfs = initramfs(scratch.path(), series, tests, arguments)?;
    eprintln!("Running the kernel tests on Linux {series}");
    let preemption = if series == NEWEST { "lazy" } else { "full" };
    let mut console = boot(&kernel, &initramfs, preemption)?;
    if console.contains(EMULATOR_FAULT) {
        eprintln!("QEMU ran a stale breakpoint in the guest's kernel. Booting it once more");
        console = boot(&kernel, &initramfs, preemption)?;
    }
    ensure!(console.lines().any(|line| line == PASSED), "the tests failed on Linux {series}");
    Ok(())
}

/// Shows the console, and returns all that it said.
fn boot(kernel: &Path, initramfs: &Path, preemption: &str) -> Result<String> {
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
        .args([
            "-append",
            &format!("console=ttyS0 loglevel=3 panic=-1 preempt={preemption} mitigations=off"),
        ])
        .args([Path::new("-kernel"), kernel, Path::new("-initrd"), initramfs])
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .spawn()?;
    let mut console = String::new();
    for line in BufReader::new(qemu.stdout.take().context("no console")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
        println!("{line}");
        console += &(line + "\n");
    }
    qemu.wait()?;
    Ok(console)
}

/// The files of the newest of Debian's cloud kernels in a series.
pub(crate) fn kernel_package(series: &str) -> Result<PathBuf> {
    let newest = |listing: &str| {
        let numbers = |name: &&str| -> Vec<u32> {
            name.split(|c: char| !c.is_ascii_digit()).flat_map(str::parse).collect()
        };
        let package = listing.lines().filter_map(|line| line.split(' ').next()).max_by_key(numbers);
        let missing = || format!("Debian has no cloud kernel of the series {series}");
        package.map(str::to_owned).with_context(missing)
    };
    let pattern =
        |kind| format!(r"^linux-{kind}-{}\.[0-9].*-cloud-amd64$", series.replace('.', r"\."));
    let name = format!("linux-{series}");
    if series == NEWEST {
        return install::package_of("trixie-backports", &name, &pattern("binary"), newest);
    }
    install::unpacked_package(&name, || {
        newest(
            &Command::new("apt-cache")
                .args(["search", "--names-only", &pattern("image")])
                .read()?,
        )
    })
}

/// Older packages have the kernel in `boot`, and newer ones beside its modules.
fn kernel(series: &str) -> Result<PathBuf> {
    let mut find = Command::new("find");
    let found =
        find.arg(kernel_package(series)?).args(["-type", "f", "-name", "vmlinuz*"]).read()?;
    Ok(found.lines().next().context("the package holds no kernel")?.into())
}

/// Every file keeps the path that it has here, so the tests find it as they do on the host.
fn initramfs(scratch: &Path, series: &str, tests: &Path, arguments: &[String]) -> Result<PathBuf> {
    let mut files: BTreeSet<PathBuf> = LOADED_LATER.map(PathBuf::from).into();
    files.extend(["memtrace", "memtraced"].map(|name| target_dir().join("debug").join(name)));
    files.extend([tests.to_owned(), "/bin/busybox".into()]);
    let programs = fs::read_dir(target_dir().join("programs"))?.flatten().map(|entry| entry.path());
    files.extend(
        programs.filter(|path| path.is_file() && path.extension().is_none_or(|kind| kind == "so")),
    );
    let libraries = Command::new("ldd").args(&files).stderr(Stdio::null()).output()?.stdout;
    let libraries = String::from_utf8_lossy(&libraries);
    files.extend(libraries.lines().filter_map(library_path).map(PathBuf::from));

    let root = scratch.join("root");
    for file in &files {
        let copy = root.join(file.strip_prefix("/")?);
        fs::create_dir_all(copy.parent().context("a file with no directory")?)?;
        fs::copy(file, copy).with_context(|| format!("cannot copy {}", file.display()))?;
    }
    // The test of swap takes a disk in memory for that. Only some kernels come with their modules.
    let unpack = r#"find "$0" -name 'brd.ko*' -exec xz -dcf {} + > "$1/brd.ko""#;
    Command::new("sh").args(["-c", unpack]).arg(kernel_package(series)?).arg(&root).run()?;
    // QEMU can run a stale breakpoint of the kernel's own code patching, and panic it. Two idle daemons
    // keep the tracepoints and perf hooks on, so that nothing is patched as the tests' daemons come and go.
    // The first memory cgroup patches the kernel's own allocator, so it is made while nothing else runs.
    let init = format!(
        "#!/bin/busybox sh
        /bin/busybox --install -s /bin
        export PATH=/usr/bin:/bin
        mkdir -p /proc /sys /dev /tmp
        mount -t proc proc /proc; mount -t sysfs sysfs /sys; mount -t devtmpfs dev /dev
        mount -t cgroup2 cgroup /sys/fs/cgroup
         echo +memory > /sys/fs/cgroup/cgroup.subtree_control; mkdir /sys/fs/cgroup/first
        sleep 3600 & idle=$!
         for n in 1 2; do {} --pid $idle --listen unix:/tmp/idle$n.sock --data-dir /tmp/idle$n 2>/tmp/idle$n.log & done
         for n in 1 2; do until grep -q 'tracing pid\\|memtraced:' /tmp/idle$n.log; do sleep 1; done; done
         uname -rv
        set -- {} --color never {}
        \"$@\" && {HARDENED} && echo {PASSED}
        reboot -f\n",
        quoted(target_dir().join("debug/memtraced")),
        quoted(tests),
        arguments.iter().map(quoted).collect::<Vec<_>>().join(" ")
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

/// The path in a line of `ldd`'s output, which is `NAME => PATH (ADDRESS)` or `PATH (ADDRESS)`.
fn library_path(line: &str) -> Option<&str> {
    let (library, _address) = line.strip_prefix('\t')?.rsplit_once(" (0x")?;
    let path = library.split_once(" => ").map_or(library, |(_name, path)| path);
    path.starts_with('/').then_some(path)
}

#[cfg(test)]
mod tests {
    use super::library_path;

    #[test]
    fn a_librarys_path_may_hold_spaces() {
        for (line, path) in [
            ("\tstacks.so => /my work/stacks.so (0x00007f00)", Some("/my work/stacks.so")),
            ("\t/lib64/ld-linux-x86-64.so.2 (0x00007f00)", Some("/lib64/ld-linux-x86-64.so.2")),
            ("\tlinux-vdso.so.1 (0x00007f00)", None),
            ("\tlibc.so => not found", None),
            ("/my work/stacks:", None),
        ] {
            assert_eq!(library_path(line), path);
        }
    }
}
