//! A Unix socket that only the daemon's readers can connect to.

use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use memtrace_setup::access::share;
use nix::sys::stat::{Mode, umask};

use crate::history::create_directory;

/// Removes its file when dropped.
pub(super) struct Socket {
    pub(super) listener: UnixListener,
    path: PathBuf,
}

impl Socket {
    pub(super) fn bind(path: &Path) -> Result<Self> {
        let address = format!("unix:{}", path.display());
        if let Ok(metadata) = path.symlink_metadata() {
            if !metadata.file_type().is_socket() {
                bail!("{} exists, and is not a socket. Choose another --listen", path.display());
            }
            if UnixStream::connect(path).is_ok() {
                bail!(
                    "another memtraced is already listening on {address}. Stop it, or give this one its own --listen"
                );
            }
            fs::remove_file(path)?;
        }
        let bind = || {
            create_directory(path.parent().unwrap_or(Path::new(".")))?;
            let usual = umask(Mode::from_bits_truncate(0o177));
            let listener = UnixListener::bind(path);
            umask(usual);
            let socket = Self { listener: listener?, path: path.to_owned() };
            share(path, 0o060).map(|()| socket)
        };
        bind().with_context(|| format!("cannot listen on {address}. Choose another --listen"))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
