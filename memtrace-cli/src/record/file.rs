//! The file that `record` writes.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use memtrace_profile::store::{Purpose, Writer};
use memtrace_setup::access;
use memtrace_tracer::{NamedTick, Pid, Tracer};
use nix::unistd::{self, AccessFlags};

use super::progress::Progress;

pub(super) struct Recording(PathBuf);

impl Recording {
    /// Checks that the file can be written, and changes nothing yet.
    pub(super) fn plan(path: Option<PathBuf>, name: &str, pid: Pid) -> Result<Self> {
        let is_plain = |c: char| c.is_alphanumeric() || matches!(c, '-' | '_' | '.' | '+');
        let name = name.trim_start_matches(['-', '.']).replace(|c| !is_plain(c), "_");
        let path = path.unwrap_or_else(|| format!("{name}-{pid}.memtrace").into());
        let shown = path.display();
        if path.symlink_metadata().is_ok_and(|metadata| !metadata.is_file())
            || path.as_os_str() == "-"
        {
            bail!("a recording must be a regular file, and {shown} is not. Choose another -o");
        }
        if File::open(&path).is_ok_and(|file| file.try_lock_shared().is_err()) {
            bail!("another memtrace is writing {shown}. Choose another -o");
        }
        let directory =
            path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
        unistd::access(&directory.join("."), AccessFlags::W_OK)
            .with_context(|| format!("cannot write {shown}. Choose another -o"))?;
        Ok(Self(path))
    }

    /// An older file is replaced only when there is something to put in its place.
    pub(super) fn fill(self, tracer: Tracer) -> Result<()> {
        let (mut writer, mut progress) = (None, Progress::new());
        tracer.run(|NamedTick { updates, surveys, .. }| {
            progress.show(&updates);
            if writer.is_none() && !updates.is_empty() {
                writer = Some(
                    self.create().with_context(|| format!("cannot write {}", self.0.display()))?,
                );
            }
            writer.iter_mut().try_for_each(|writer| {
                writer.append_surveys(&surveys)?;
                Ok(writer.append(&updates)?)
            })
        })?;
        progress.clear();
        if let Some(writer) = writer {
            writer.close()?;
            progress.summarize(&self.0);
        }
        Ok(())
    }

    fn create(&self) -> Result<Writer> {
        for suffix in ["", "-wal", "-shm"] {
            let mut name = self.0.clone().into_os_string();
            name.push(suffix);
            let _ = fs::remove_file(name);
        }
        File::options().write(true).create_new(true).mode(0o600).open(&self.0)?;
        access::share(&self.0, 0o040)?;
        Ok(Writer::open(&self.0, Purpose::Recording)?)
    }
}
