//! Container images, as OCI archives, with no container engine. They hold what deploy/Dockerfile's does.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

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

/// Writes the image `name`, of `programs` and their libraries, which runs `entry`.
pub(crate) fn write(
    name: &str,
    programs: &[PathBuf],
    entry: &[&str],
    archive: &Path,
) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let [files, layer, layout] =
        ["files", "layer.tar", "layout"].map(|name| scratch.path().join(name));
    Command::new(root().join("deploy/with-libraries")).arg(&files).args(programs).run()?;
    tar(&files, &layer)?;

    fs::create_dir_all(layout.join("blobs/sha256"))?;
    let blob = |kind: &str, bytes: Vec<u8>| -> Result<Value> {
        let digest: String =
            Sha256::digest(&bytes).iter().map(|byte| format!("{byte:02x}")).collect();
        fs::write(layout.join("blobs/sha256").join(&digest), &bytes)?;
        Ok(
            json!({ "mediaType": format!("application/vnd.oci.image.{kind}"), "digest": format!("sha256:{digest}"), "size": bytes.len() }),
        )
    };
    let layer = blob("layer.v1.tar", fs::read(layer)?)?;
    let config = json!({
        "architecture": "amd64",
        "os": "linux",
        "config": { "Entrypoint": entry, "Env": ["PATH=/usr/bin"] },
        "rootfs": { "type": "layers", "diff_ids": [layer["digest"]] },
    });
    let manifest = json!({ "schemaVersion": 2, "config": blob("config.v1+json", config.to_string().into())?, "layers": [layer] });
    let mut manifest = blob("manifest.v1+json", manifest.to_string().into())?;
    // That is how runtimes spell out a name with no registry.
    manifest["annotations"] =
        json!({ "io.containerd.image.name": format!("docker.io/library/{name}") });
    fs::write(
        layout.join("index.json"),
        json!({ "schemaVersion": 2, "manifests": [manifest] }).to_string(),
    )?;
    fs::write(layout.join("oci-layout"), r#"{"imageLayoutVersion": "1.0.0"}"#)?;
    tar(&layout, archive)
}

pub(crate) fn write_memtrace(binaries: &Path, archive: &Path) -> Result<()> {
    write(
        MEMTRACE,
        &["memtrace", "memtraced"].map(|name| binaries.join(name)),
        &["memtraced"],
        archive,
    )
}
