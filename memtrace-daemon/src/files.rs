//! The daemon's store on disk, made so that only its readers can get at it.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use memtrace_profile::store::{FILE_NAME, Purpose, Retention, Writer};
use memtrace_tracer::access::share;
use nix::fcntl::OFlag;
use nix::sys::stat::{Mode, umask};

/// Anyone may pass through the directory. The files in it say who may read them.
pub(crate) fn create_directory(path: &Path) -> io::Result<()> {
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
