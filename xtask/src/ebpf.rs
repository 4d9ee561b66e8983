//! Builds the committed BPF object, the same to the byte on every machine.

#[path = "../../memtrace-tracer/bpf/digest.rs"]
mod digest;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use object::build::elf::{Builder, SectionData};

use crate::shell::{Run, cargo, root, target_dir};
use crate::{btf, install};

/// bpf-linker borrows rustc's LLVM, so the two versions go together.
const RUSTC: &str = "1.95.0";
const BPF_LINKER: &str = "0.10.4";
const OBJECT: &str = "memtrace-tracer/bpf/memtrace.bpf.o";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Change nothing: lint the programs, and fail if the committed object is not what they give
    #[arg(long)]
    pub(crate) check: bool,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    bpf_cargo("build")?.run()?;
    let object =
        reproducible(&fs::read(target_dir().join("bpfel-unknown-none/ebpf/memtrace-ebpf"))?)?;
    if options.check {
        bpf_cargo("clippy")?.args(["--", "-D", "warnings"]).run()?;
        let is_current = fs::read(root().join(OBJECT))? == object;
        ensure!(is_current, "{OBJECT} is not what its sources give. Run `cargo xtask ebpf`");
    } else {
        fs::write(root().join(OBJECT), object)?;
        fs::write(root().join(digest::DIGEST_FILE), digest::of_sources(root())?)?;
    }
    Ok(())
}

fn bpf_cargo(subcommand: &str) -> Result<Command> {
    let version = Command::new("rustc").arg("--version").read()?;
    ensure!(
        version.split(' ').nth(1) == Some(RUSTC),
        "the BPF object is built with Rust {RUSTC}, not {}. Run `cargo +{RUSTC} xtask ebpf`",
        version.trim()
    );
    let linker = install::cargo_tool("bpf-linker", BPF_LINKER)?.join("bpf-linker");
    let library = library_source()?;
    let cargo_home =
        env::var_os("CARGO_HOME").context("CARGO_HOME is not set: run through cargo")?;
    let mut flags = vec![
        r#"--cfg=bpf_target_arch="x86_64""#.to_owned(),
        // Version 3 has atomic fetch-and-add.
        "-Ctarget-cpu=v3".to_owned(),
        "-Clink-arg=--btf".to_owned(),
        format!("-Clinker={}", linker.display()),
        format!("--remap-path-prefix={}=", root().display()),
        format!("--remap-path-prefix={}=library", library.display()),
    ];
    // A registry's folder is named after its address, which differs between mirrors.
    for registry in fs::read_dir(Path::new(&cargo_home).join("registry/src"))? {
        flags.push(format!("--remap-path-prefix={}=registry", registry?.path().display()));
    }
    let mut command = cargo();
    command
        .args([subcommand, "--package", "memtrace-ebpf", "--features", "bpf", "--profile", "ebpf"])
        .args(["--target", "bpfel-unknown-none", "-Zbuild-std=core"])
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", library);
    Ok(command)
}

/// The source of `core`, from rustup where it can be had there.
fn library_source() -> Result<PathBuf> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";
    let sysroot = Command::new("rustc").args(["--print", "sysroot"]).read()?;
    let installed = Path::new(sysroot.trim()).join(LIBRARY);
    if !installed.exists() && !install::has_program("micromamba") {
        Command::new("rustup").args(["component", "add", "rust-src"]).run()?;
    }
    if installed.exists() {
        return Ok(installed);
    }
    Ok(install::conda_package(&format!("rust-src={RUSTC}"), &["--no-deps"])?.join(LIBRARY))
}

/// Returns the linker's object without what differs between machines or between builds.
fn reproducible(object: &[u8]) -> Result<Vec<u8>> {
    let mut builder = Builder::read(object)?;
    for section in &mut builder.sections {
        // DWARF is only the linker's way to BTF, and four fifths of the file.
        section.delete =
            section.name.starts_with(b".debug") || section.name.starts_with(b".rel.debug");
        if let (b".BTF", SectionData::Data(types)) = (&*section.name, &mut section.data) {
            *types = btf::without_declarations(types)?.into();
        }
    }
    builder.delete_orphans();
    // A mangled name holds a hash of the path at which this machine keeps the source of `core`.
    for symbol in &mut builder.symbols {
        let plain = format!("{:#}", rustc_demangle::demangle(str::from_utf8(&symbol.name)?));
        symbol.name = plain.into_bytes().into();
    }
    // LLVM keeps the names of sections with those of symbols, and this writer keeps them apart.
    let names = builder.sections.add();
    names.name = ".shstrtab".into();
    names.sh_type = object::elf::SHT_STRTAB;
    names.data = SectionData::SectionString;
    let mut stripped = Vec::new();
    builder.write(&mut stripped)?;
    Ok(stripped)
}
