//! Refuses to build with a BPF object that is older than its sources.

#[path = "bpf/digest.rs"]
mod digest;

use std::path::Path;
use std::{fs, io};

fn main() -> io::Result<()> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    for path in digest::SOURCES.iter().chain([&digest::DIGEST_FILE]) {
        println!("cargo::rerun-if-changed=../{path}");
    }
    if fs::read_to_string(root.join(digest::DIGEST_FILE))? != digest::of_sources(&root)? {
        println!(
            "cargo::error=the BPF sources have changed since the objects in bpf/ were built from them. \
             Run `cargo xtask ebpf`"
        );
    }
    Ok(())
}
