//! Runs tests on one of Debian's kernels, under QEMU, from an initramfs.

mod host_files;
mod kernel;

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

pub(crate) use self::host_files::copy_host_files;
pub(crate) use self::kernel::Kernel;
use crate::arch::Arch;
use crate::install;
use crate::shell::{Run, quoted};

/// QEMU crashes about one boot in a hundred this way, even with only busybox in the guest.
const EMULATOR_FAULT: &str = "Oops: int3";
const PASSED: &str = "the tests passed in the guest";

pub(crate) fn install_emulator(arch: Arch) -> Result<()> {
    let qemu = match arch {
        Arch::Amd64 => "qemu-system-x86",
        Arch::Arm64 => "qemu-system-arm",
    };
    install::debian_packages(&["busybox-static", "cpio", qemu, "xz-utils"])
}

pub(crate) struct Guest {
    pub(crate) kernel: Kernel,
    /// The directory that is to be the guest's root, once it has been given an `init`.
    pub(crate) root: PathBuf,
    /// Where the guest has `memtraced`.
    pub(crate) daemon: PathBuf,
}

/// The shell's line for a run of a test executable. A guest is slow, so a test says why it has failed at once.
pub(crate) fn test_line(tests: &Path, arguments: &[String]) -> String {
    let arguments: Vec<_> = arguments.iter().map(quoted).collect();
    format!("{} --color never --no-capture {}", quoted(tests), arguments.join(" "))
}

/// The line for those of the tests that change the guest for good, which must come after all others. See
/// tests/tests/kernel/hardened.rs.
pub(crate) fn hardening_line(tests: &Path, arguments: &[String]) -> String {
    format!("MEMTRACE_TEST_GUEST=1 {} --ignored --test-threads=1", test_line(tests, arguments))
}

impl Guest {
    /// Boots the guest, and fails unless each of these lines of the shell succeeds there.
    pub(crate) fn run(&self, lines: &[String]) -> Result<()> {
        install_emulator(self.kernel.arch())?;
        let scratch = tempfile::tempdir()?;
        let initramfs = scratch.path().join("initramfs");
        self.write_initramfs(lines, &initramfs)?;
        eprintln!("Running tests on {}", self.kernel);
        let mut console = self.boot(&initramfs)?;
        if console.contains(EMULATOR_FAULT) {
            eprintln!("QEMU ran a stale breakpoint in the guest's kernel. Booting it once more");
            console = self.boot(&initramfs)?;
        }
        ensure!(console.lines().any(|line| line == PASSED), "the tests failed on {}", self.kernel);
        Ok(())
    }

    /// Shows the console, and returns all that it said.
    fn boot(&self, initramfs: &Path) -> Result<String> {
        let (arch, preemption) = (self.kernel.arch(), self.kernel.preemption());
        let (board, console) = match arch {
            Arch::Amd64 => ("pc", "ttyS0"),
            Arch::Arm64 => ("virt", "ttyAMA0"),
        };
        let options =
            format!("console={console} loglevel=3 panic=-1 preempt={preemption} mitigations=off");
        let mut qemu = Command::new("timeout")
            .args(["60m", &format!("qemu-system-{}", arch.gnu()), "-accel", "tcg", "-M", board])
            .args(["-cpu", self.kernel.processor(), "-smp", "2", "-m", "4096", "-append", &options])
            .args(["-nodefaults", "-display", "none", "-serial", "stdio", "-no-reboot"])
            .args([Path::new("-kernel"), &self.kernel.image()?, Path::new("-initrd"), initramfs])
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

    fn write_initramfs(&self, lines: &[String], archive: &Path) -> Result<()> {
        // The test of swap takes a disk in memory for that.
        let unpack = r#"find "$0" -name 'brd.ko*' -exec xz -dcf {} + > "$1/brd.ko""#;
        Command::new("sh").args(["-c", unpack]).arg(self.kernel.files()?).arg(&self.root).run()?;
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
            ip link set lo up
            echo +memory > /sys/fs/cgroup/cgroup.subtree_control; mkdir /sys/fs/cgroup/first
            sleep 3600 & idle=$!
            for n in 1 2; do {} --pid $idle --listen unix:/tmp/idle$n.sock --data-dir /tmp/idle$n 2>/tmp/idle$n.log & done
            for n in 1 2; do until grep -q 'tracing pid\\|memtraced:' /tmp/idle$n.log; do sleep 1; done; done
            uname -mrv
            {}
            [ -z \"$failed\" ] && echo {PASSED}
            reboot -f\n",
            quoted(&self.daemon),
            lines.iter().map(|line| format!("{line} || failed=1\n")).collect::<String>()
        );
        fs::write(self.root.join("init"), init)?;
        fs::set_permissions(self.root.join("init"), fs::Permissions::from_mode(0o755))?;
        Command::new("sh")
            .args(["-c", "find . | cpio --quiet -o -H newc"])
            .current_dir(&self.root)
            .stdout(File::create(archive)?)
            .run()
    }
}
