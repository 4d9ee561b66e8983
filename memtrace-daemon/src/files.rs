//! The daemon's store and sockets on disk, made so that only its readers can get at them.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, OpenOptionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use memtrace_api::Address;
use memtrace_profile::store::{FILE_NAME, Purpose, Retention, Writer};
use memtrace_tracer::access::share;
use nix::fcntl::OFlag;
use nix::sys::stat::{Mode, umask};

/// Anyone may pass through the directory. The files in it say who may read them.
fn create_directory(path: &Path) -> io::Result<()> {
    let usual = umask(Mode::empty());
    let created = DirBuilder::new().recursive(true).mode(0o755).create(path);
    umask(usual);
    created
}

pub(crate) fn open_store(data_dir: &Path, retention: Retention) -> Result<(PathBuf, Writer)> {
    let path = data_dir.join(FILE_NAME);
    let prepare = || {
        create_directory(data_dir)?;
        let mut options = File::options();
        let file = options
            .append(true)
            .create(true)
            .mode(0o600)
            .custom_flags(OFlag::O_NOFOLLOW.bits())
            .open(&path)?;
        // SQLite gives its log the owner and mode that the store has then. A store that another
        // daemon is using is left as it is.
        if file.try_lock_shared().is_ok() { share(&path, 0o040) } else { Ok(()) }
    };
    prepare().with_context(|| {
        format!("cannot keep history in {}. Choose another --data-dir", data_dir.display())
    })?;
    let writer = Writer::open(&path, Purpose::History(retention))?;
    Ok((path, writer))
}

/// Removes its file when dropped.
pub(crate) struct Socket {
    pub(crate) listener: UnixListener,
    path: PathBuf,
}

impl Socket {
    pub(crate) fn bind(address: &Address) -> Result<Self> {
        let Address::Unix(path) = address;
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
            let socket = Self { listener: listener?, path: path.clone() };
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
