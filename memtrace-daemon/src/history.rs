//! The daemon's store: made so that only its readers can get at it, and kept through a disk's faults.

use std::collections::VecDeque;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use anyhow::{Context, Result, bail};
use memtrace_profile::record::Update;
use memtrace_profile::store::{FILE_NAME, Purpose, Retention, Writer};
use memtrace_profile::{Error, time};
use memtrace_setup::access::share;
use memtrace_tracer::NamedTick;
use nix::fcntl::OFlag;
use nix::sys::stat::{Mode, umask};

/// Each tick builds on the last, so none can be skipped. So many of their parts may wait for the disk.
const MAX_WAITING: usize = 1_000_000;

/// Anyone may pass through the directory. The files in it say who may read them.
pub(crate) fn create_directory(path: &Path) -> io::Result<()> {
    let usual = umask(Mode::empty());
    let created = DirBuilder::new().recursive(true).mode(0o755).create(path);
    umask(usual);
    created
}

pub(crate) struct History {
    pub(crate) path: PathBuf,
    pub(crate) writer: Writer,
    /// The ticks before this one are in the store, whole.
    pub(crate) stored_until: Arc<AtomicU32>,
    waiting: VecDeque<NamedTick>,
    waiting_parts: usize,
}

fn parts(tick: &NamedTick) -> usize {
    // An update by itself weighs about as much as ten changes, and a survey as much as a hundred.
    100 * tick.surveys.len()
        + (tick.updates.iter())
            .map(|update| {
                10 + update.changes.len() + 4 * (update.stacks.len() + update.locations.len())
            })
            .sum::<usize>()
}

impl History {
    pub(crate) fn open(data_dir: &Path, retention: Retention) -> Result<Self> {
        let path = data_dir.join(FILE_NAME);
        let advice =
            || format!("cannot keep history in {}. Choose another --data-dir", data_dir.display());
        let open = || {
            create_directory(data_dir).and_then(|()| create_file(&path)).with_context(advice)?;
            anyhow::Ok(Writer::open(&path, Purpose::History(retention)))
        };
        let writer = match open()? {
            Err(Error::Damaged(what)) => {
                let aside = set_aside(&path).with_context(advice)?;
                tracing::warn!(
                    "the store is damaged ({what}). It is kept as {}, and memtraced starts a new, \
                     empty history",
                    aside.display()
                );
                open()??
            }
            writer => writer?,
        };
        Ok(Self {
            path,
            writer,
            stored_until: Arc::default(),
            waiting: VecDeque::new(),
            waiting_parts: 0,
        })
    }

    /// Stores a tick, and any that waited for the disk. Returns those that were stored.
    pub(crate) fn store(&mut self, tick: NamedTick) -> Result<Vec<Vec<Update>>> {
        let (was_behind, did_fit) = (!self.waiting.is_empty(), self.writer.fits_disk());
        self.waiting_parts += parts(&tick);
        self.waiting.push_back(tick);
        let mut stored = Vec::new();
        while let Some(tick) = self.waiting.front() {
            let surveys = self.writer.append_surveys(&tick.surveys);
            match surveys.and_then(|()| self.writer.append(&tick.updates)) {
                Ok(()) => {
                    self.waiting_parts -= parts(tick);
                    self.stored_until.store(tick.complete_before.0, SeqCst);
                    stored.extend(self.waiting.pop_front().map(|tick| tick.updates));
                }
                Err(error @ Error::Damaged(_)) => {
                    bail!(
                        "{error}. If you restart memtraced, it moves the damaged file aside by \
                         itself"
                    )
                }
                Err(error) if self.waiting_parts > MAX_WAITING => {
                    bail!("{error}. Too much unsaved data has built up in memory, so tracing stops")
                }
                Err(error) => {
                    if !was_behind {
                        tracing::warn!(
                            "{error}. Tracing goes on, and new data waits in memory until it can \
                             be written"
                        );
                    }
                    return Ok(stored);
                }
            }
        }
        if was_behind {
            tracing::info!(
                "the store can be written again, and memtraced has caught up on the unsaved data"
            );
        }
        if did_fit && !self.writer.fits_disk() {
            tracing::warn!(
                "the history takes more than --max-disk, and what is left cannot be deleted: it \
                 belongs to traces that are running or have just ended. Raise --max-disk"
            );
        }
        Ok(stored)
    }

    pub(crate) fn is_behind(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub(crate) fn close(self) -> Result<()> {
        if self.is_behind() {
            bail!(
                "the last {} updates (about one a second) could not be stored. The history before \
                 them is intact",
                self.waiting.len()
            );
        }
        Ok(self.writer.close()?)
    }
}

fn create_file(path: &Path) -> io::Result<()> {
    let file = File::options()
        .append(true)
        .create(true)
        .mode(0o600)
        .custom_flags(OFlag::O_NOFOLLOW.bits())
        .open(path)?;
    // SQLite gives its log the owner and mode that the store has then. A store that another daemon is
    // using is left as it is.
    if file.try_lock_shared().is_ok() { share(path, 0o040) } else { Ok(()) }
}

/// With its log, and under a name that nothing has.
fn set_aside(path: &Path) -> io::Result<PathBuf> {
    let aside = path.with_file_name(format!("damaged-{}.memtrace", time::now()));
    for suffix in ["-shm", "-wal", ""] {
        let [from, to] =
            [path, &aside].map(|path| [path.as_os_str(), suffix.as_ref()].join("".as_ref()));
        match fs::hard_link(&from, to) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            linked => linked.and_then(|()| fs::remove_file(from))?,
        }
    }
    Ok(aside)
}
