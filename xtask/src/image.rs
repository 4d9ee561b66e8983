//! Container images, as OCI archives, with no container engine. They hold what deploy/Dockerfile's does.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::arch::Arch;
use crate::debian::Suite;
use crate::shell::{Run, root};

const MEMTRACE: &str = concat!("memtrace:", env!("CARGO_PKG_VERSION"));

pub(crate) fn tar(directory: &Path, archive: &Path) -> Result<()> {
    let flags = [
        "--create",
        "--auto-compress",
        "--sort=name",
        "--owner=0",
        "--group=0",
        "--numeric-owner",
        "--file",
    ];
    let entries = fs::read_dir(directory)?.flatten().map(|entry| entry.file_name());
    Command::new("tar").args(flags).arg(archive).arg("-C").arg(directory).args(entries).run()
}

/// Writes the image `name`, which runs `entry`. For each processor it has these programs and their libraries.
pub(crate) fn write(
    name: &str,
    variants: &[(Arch, Vec<PathBuf>)],
    entry: &[&str],
    archive: &Path,
) -> Result<()> {
    let layout = tempfile::tempdir()?;
    let blobs = layout.path().join("blobs/sha256");
    fs::create_dir_all(&blobs)?;
    let blob = |kind: &str, bytes: Vec<u8>| -> Result<Value> {
        let digest: String =
            Sha256::digest(&bytes).iter().map(|byte| format!("{byte:02x}")).collect();
        fs::write(blobs.join(&digest), &bytes)?;
        Ok(
            json!({ "mediaType": media_type(kind), "digest": format!("sha256:{digest}"), "size": bytes.len() }),
        )
    };
    let document = |kind: &str, mut fields: Value| {
        (fields["schemaVersion"], fields["mediaType"]) = (2.into(), media_type(kind).into());
        blob(kind, fields.to_string().into())
    };
    let manifest = |(arch, programs): &(Arch, Vec<PathBuf>)| -> Result<Value> {
        let layer = blob("layer.v1.tar", layer(*arch, programs)?)?;
        let platform = json!({ "architecture": arch.debian(), "os": "linux" });
        let mut config = platform.clone();
        config["config"] = json!({ "Entrypoint": entry, "Env": ["PATH=/usr/bin"] });
        config["rootfs"] = json!({ "type": "layers", "diff_ids": [layer["digest"]] });
        let config = blob("config.v1+json", config.to_string().into())?;
        let mut manifest =
            document("manifest.v1+json", json!({ "config": config, "layers": [layer] }))?;
        manifest["platform"] = platform;
        Ok(manifest)
    };
    let manifests = variants.iter().map(manifest).collect::<Result<Vec<_>>>()?;
    let mut image = document("index.v1+json", json!({ "manifests": manifests }))?;
    // That is how runtimes spell out a name with no registry.
    image["annotations"] =
        json!({ "io.containerd.image.name": format!("docker.io/library/{name}") });
    let index = json!({ "schemaVersion": 2, "manifests": [image] });
    fs::write(layout.path().join("index.json"), index.to_string())?;
    fs::write(layout.path().join("oci-layout"), r#"{"imageLayoutVersion": "1.0.0"}"#)?;
    tar(layout.path(), archive)
}

fn media_type(kind: &str) -> String {
    format!("application/vnd.oci.image.{kind}")
}

/// The archive of `programs` and their libraries. For the other processor, those come from Debian 12.
fn layer(arch: Arch, programs: &[PathBuf]) -> Result<Vec<u8>> {
    let scratch = tempfile::tempdir()?;
    let [files, archive] = ["files", "layer.tar"].map(|name| scratch.path().join(name));
    let mut gather = Command::new(root().join("deploy/with-libraries"));
    if arch != Arch::HOST {
        let libraries = Suite { name: "bookworm", arch }.root(&["libgcc-s1"])?;
        gather.env("LDD", arch.user_emulator()? + " -E LD_TRACE_LOADED_OBJECTS=1");
        gather.env("QEMU_LD_PREFIX", libraries);
    }
    gather.arg(&files).args(programs).run()?;
    tar(&files, &archive)?;
    Ok(fs::read(archive)?)
}

/// Each processor comes with the directory of its binaries.
pub(crate) fn write_memtrace(binaries: &[(Arch, PathBuf)], archive: &Path) -> Result<()> {
    let programs = |(arch, directory): &(Arch, PathBuf)| {
        (*arch, ["memtrace", "memtraced"].map(|name| directory.join(name)).into())
    };
    write(MEMTRACE, &Vec::from_iter(binaries.iter().map(programs)), &["memtraced"], archive)
}
