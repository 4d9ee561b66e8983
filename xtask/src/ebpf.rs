//! Builds the committed BPF objects, one for each processor, the same to the byte on every machine.

#[path = "../../memtrace-tracer/bpf/digest.rs"]
mod digest;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use object::build::elf::{Builder, SectionData};

use crate::arch::Arch;
use crate::shell::{Run, cargo, root, target_dir};
use crate::{btf, install, programs};

/// bpf-linker borrows rustc's LLVM, so the two versions go together.
const RUSTC: &str = "1.100.1";
const BPF_LINKER: &str = "0.13.0";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Change nothing: lint the programs, and fail if a committed object is not what they give
    #[arg(long)]
    pub(crate) check: bool,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    for arch in Arch::ALL {
        bpf_cargo("build", arch)?.run()?;
        let linked = build_dir(arch).join("bpfel-unknown-none/ebpf/memtrace-ebpf");
        let object = reproducible(&fs::read(linked)?)?;
        let committed = format!("memtrace-tracer/bpf/{}.bpf.o", arch.gnu());
        if options.check {
            bpf_cargo("clippy", arch)?.args(["--", "-D", "warnings"]).run()?;
            let is_current = fs::read(root().join(&committed))? == object;
            ensure!(is_current, "{committed} is not what its sources give. Run `cargo xtask ebpf`");
        } else {
            fs::write(root().join(committed), object)?;
        }
    }
    if !options.check {
        fs::write(root().join(digest::DIGEST_FILE), digest::of_sources(root())?)?;
    }
    Ok(())
}

/// The two builds differ only in their flags, so in one directory each would undo the other.
fn build_dir(arch: Arch) -> PathBuf {
    target_dir().join("bpf").join(arch.gnu())
}

fn bpf_cargo(subcommand: &str, arch: Arch) -> Result<Command> {
    let version = Command::new("rustc").arg("--version").read()?;
    ensure!(
        version.split(' ').nth(1) == Some(RUSTC),
        "the BPF object is built with Rust {RUSTC}, not {}. Run `cargo +{RUSTC} xtask ebpf`",
        version.trim()
    );
    install::rust_component("rust-src")?;
    let sysroot = PathBuf::from(Command::new("rustc").args(["--print", "sysroot"]).read()?.trim());
    let (linker, library) =
        (install_linker(&sysroot)?, sysroot.join("lib/rustlib/src/rust/library"));
    let cargo_home =
        env::var_os("CARGO_HOME").context("CARGO_HOME is not set: run through cargo")?;
    let mut flags = vec![
        format!(r#"--cfg=bpf_target_arch="{}""#, arch.gnu()),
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
        .args(["--target", "bpfel-unknown-none", "-Zbuild-std=core", "--target-dir"])
        .arg(build_dir(arch))
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
    Ok(command)
}

/// Builds bpf-linker against the LLVM in rustc's `sysroot`, which is sure to read what rustc writes.
fn install_linker(sysroot: &Path) -> Result<PathBuf> {
    let is_llvm = |name: &OsString| name.as_encoded_bytes().starts_with(b"libLLVM.so.");
    let name = fs::read_dir(sysroot.join("lib"))?
        .filter_map(|entry| Some(entry.ok()?.file_name()))
        .find(is_llvm)
        .context("this rustc has no LLVM of its own. Install Rust with rustup")?;
    let prefix = install::cache_dir()?.join("llvm");
    fs::create_dir_all(prefix.join("lib"))?;
    // The build looks for the library under its plain name, and the built program under its full one.
    for link in ["libLLVM.so".as_ref(), &*name] {
        programs::replace_link(&sysroot.join("lib").join(&name), &prefix.join("lib").join(link))?;
    }
    let tools = install::cargo_tool("bpf-linker", BPF_LINKER, &[("LLVM_PREFIX", &prefix)])?;
    Ok(tools.join("bpf-linker"))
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
