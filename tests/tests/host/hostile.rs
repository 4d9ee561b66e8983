//! Targets whose files and tables are wrong. Each gets a reason, and the others go on.

use std::fs;

use memtrace_tests::{
    Daemon, Recording, Running, Scratch, Source, command, preloading, program, stdout_of,
};

use crate::daemon::leaking;

/// Traces `hostile` beside an ordinary process. Returns the status.
fn beside_another(hostile: &Running) -> String {
    let mut ordinary = leaking();
    let mut daemon = Daemon::spawn(&format!("{},{}", hostile.pid(), ordinary.pid()), |_| {});
    daemon.process.read_until(&format!("tracing pid {}", ordinary.pid()));
    let truth = ordinary.step();
    daemon.report(&["--pid", &ordinary.pid()]).assert_exact(&truth);
    daemon.status()
}

#[test]
fn a_damaged_or_enormous_library() {
    let scratch = Scratch::default();
    let [damaged, enormous] = ["damaged.so", "enormous.so"].map(|name| scratch.path(name));
    let mut bytes = fs::read(program("first-plugin.so")).unwrap();
    fs::write(&damaged, &bytes[..5000]).unwrap();
    // The size in the file of the second segment, which is the code.
    bytes[64 + 56 + 32..][..8].copy_from_slice(&(9_u64 << 30).to_le_bytes());
    fs::write(&enormous, bytes).unwrap();
    fs::File::options().write(true).open(&enormous).unwrap().set_len(10 << 30).unwrap();
    let script = "
import mmap, sys
files = [open(path) for path in sys.argv[1:]]
maps = [mmap.mmap(file.fileno(), 4096, prot=mmap.PROT_READ | mmap.PROT_EXEC) for file in files]
input('ready\\n')";
    let status =
        beside_another(&Running::target(&["/usr/bin/python3", "-uc", script, &damaged, &enormous]));
    for reason in [
        "damaged.so: it is not a 64-bit ELF file",
        "enormous.so: its code takes 9.0 GiB, and the limit is 2.0 GiB",
    ] {
        assert!(status.contains(reason), "{status}");
    }
}

#[test]
fn a_jvm_with_nonsense_in_its_tables() {
    let mut jvm = command(&[&program("volume-glibc"), "blocks", "10"]);
    jvm.envs(preloading("nonsense.so"));
    let mut jvm = Running::start(jvm);
    jvm.read_until("ready");
    let status = beside_another(&jvm);
    assert!(status.contains("a JVM whose tables make no sense"), "{status}");
}

#[test]
fn chromium_and_rustc_are_within_the_limits() {
    let sysroot = stdout_of(&mut command(&["rustc", "--print", "sysroot"]));
    for program in ["/usr/lib/chromium/chromium", &format!("{}/bin/rustc", sysroot.trim())] {
        let report = Recording::of(&[program, "--version"]).report(&["--metric", "mapped_space"]);
        assert!(
            report.whole_share() > 0.99
                && !report.notices.iter().any(|notice| notice.contains("cannot")),
            "{:?}",
            report.notices
        );
    }
}
