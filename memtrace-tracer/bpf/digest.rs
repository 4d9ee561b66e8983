//! The digest of the sources of the committed BPF object. xtask writes it; the build checks it.

use std::path::{Path, PathBuf};
use std::{fs, io};

use sha2::{Digest, Sha256};

pub(crate) const SOURCES: [&str; 2] = ["memtrace-common/src", "memtrace-ebpf/src"];
pub(crate) const DIGEST_FILE: &str = "memtrace-tracer/bpf/sources.sha256";

pub(crate) fn of_sources(root: &Path) -> io::Result<String> {
    let mut files = Vec::new();
    for directory in SOURCES {
        list(root, Path::new(directory), &mut files)?;
    }
    files.sort();
    let mut digest = Sha256::new();
    for file in files {
        digest.update(file.as_os_str().as_encoded_bytes());
        digest.update(fs::read(root.join(file))?);
    }
    Ok(digest.finalize().iter().map(|byte| format!("{byte:02x}")).collect::<String>() + "\n")
}

fn list(root: &Path, directory: &Path, files: &mut Vec<PathBuf>) -> io::Result<()> {
    for entry in fs::read_dir(root.join(directory))? {
        let entry = entry?;
        let path = directory.join(entry.file_name());
        if entry.file_type()?.is_dir() {
            list(root, &path, files)?;
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            files.push(path);
        }
    }
    Ok(())
}
