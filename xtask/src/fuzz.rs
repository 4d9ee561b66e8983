//! Runs every target in fuzz/, side by side.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::arch::Arch;
use crate::shell::{Run, root, target_dir};
use crate::{install, programs};

const CARGO_FUZZ: &str = "0.13.2";

/// Each target, with inputs to start from.
const TARGETS: [(&str, &[&[u8]]); 9] = [
    (
        "dumps",
        &[
            b"heap_v2/512\n t*: 1: 8 [0: 0]\n@ 0x1011 0x31\n t*: 1: 8 [2: 16]\n t0: 1: 8 [2: 16]\n\
              MAPPED_LIBRARIES:\n1000-2000 r-xp 1000 fe:00 4 /a\n7000-8000 rw-p 0 0:0 0 [stack]\n",
            b"heap profile: 1: 8 [2: 16] @ heapprofile\n1: 8 [2: 16] @ 0x11\nMAPPED_LIBRARIES:\n",
            b"heap profile: 1: 8 [1: 8] @ heap_v2/64\n1: 8 [1: 8] @ 0x11\nMAPPED_LIBRARIES:\n",
            b"heap profile: 1: 8 [1: 8] @ growth\n1: 8 [1: 8] @ 0x11\nMAPPED_LIBRARIES:\n",
            b"heap profile: 1: 8 [1: 8] @ heap/64\n1: 8 [1: 8] @ 0x11\n#\t0x10\tf+0x1\ta.go:3\n\
              # runtime.MemStats\n",
            // This is a pprof profile with one each of sample, label, mapping, location and function.
            b"\x0a\x04\x08\x01\x10\x02\x12\x0a\x08\x01\x10\x40\x1a\x04\x08\x03\x18\x07\
              \x1a\x06\x08\x01\x18\x7f\x28\x02\x22\x0a\x08\x01\x10\x01\x18\x10\x22\x02\x08\x01\
              \x2a\x04\x08\x01\x10\x01\x32\x00\x32\x0binuse_space\x32\x05bytes\x32\x03pid\
              \x32\x03cpu\x32\x0bnanoseconds\x48\x01\x60\x40\x68\x01",
        ],
    ),
    ("heap", &[&[0; 11]]),
    (
        "typed",
        &[
            b"1h30m ago",
            b"2026-01-31T14:05:00Z",
            b"@1769868300.5",
            b"14:05",
            b"1.5MiB/5m",
            b"since=10m&pid=1&at=peak",
        ],
    ),
    ("store", &[b"\x05\x01\x02\x09\x10\x20"]),
    ("elf", &[]),
    (
        "process",
        &[
            b"0x10 0x20 void a.B.c(int)\n",
            b"7f00-7f80 r-xp 00026000 fe:00 42 /lib",
            b"0::/a/b\nUid:\t1\t1",
            b"_ZN1a1bEv",
        ],
    ),
    ("jvm", &[&[0; 2048], &[8; 2048]]),
    ("python", &[&[0; 4]]),
    ("go", &[&[0; 4]]),
];

#[derive(clap::Args)]
pub(crate) struct Options {
    /// How long each runs
    #[arg(long, default_value_t = 600)]
    seconds: u32,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let tool = install::cargo_tool("cargo-fuzz", CARGO_FUZZ, &[])?.join("cargo-fuzz");
    let (programs, directory) =
        (programs::build(&["first-plugin.so", "tiny-malloc.so"])?, target_dir().join("fuzz"));
    // The parsers are safe Rust, so the checks of a debug build serve in place of a sanitizer.
    let mut build = Command::new(tool);
    build
        .args(["fuzz", "build", "--dev", "--sanitizer", "none", "--target-dir"])
        .arg(&directory)
        .current_dir(root())
        .run()?;
    let mut children = Vec::new();
    for (target, seeds) in TARGETS {
        let corpus = directory.join("corpus").join(target);
        fs::create_dir_all(&corpus)?;
        seeds
            .iter()
            .enumerate()
            .try_for_each(|(index, seed)| fs::write(corpus.join(index.to_string()), seed))?;
        for name in ["first-plugin.so", "tiny-malloc.so"].into_iter().filter(|_| target == "elf") {
            fs::copy(programs.join(name), corpus.join(name))?;
        }
        let mut fuzzer =
            Command::new(directory.join(Arch::HOST.rust_target()).join("debug").join(target));
        fuzzer.args([
            &format!("-max_total_time={}", options.seconds),
            "-timeout=30",
            "-verbosity=0",
            "-print_final_stats=1",
        ]);
        fuzzer.arg(format!("-artifact_prefix={}-", directory.join(target).display())).arg(corpus);
        children.push((target, fuzzer.spawn()?));
    }
    let failed = children.into_iter().filter_map(|(target, mut child)| {
        (!child.wait().is_ok_and(|status| status.success())).then_some(target)
    });
    let failed: Vec<&str> = failed.collect();
    ensure!(
        failed.is_empty(),
        "{failed:?} found inputs that fail. They are in {}",
        directory.display()
    );
    Ok(())
}
