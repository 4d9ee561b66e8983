//! Why a scan has no result.

use std::io;

use memtrace_profile::units::bytes;

#[derive(Debug, thiserror::Error)]
pub enum ScanFailure {
    #[error("the scan was interrupted")]
    Interrupted,
    #[error(
        "the scan would take about {} of memory, and may take {}. {remedy}",
        bytes(*.needed), bytes(*.allowed)
    )]
    TooLarge { needed: u64, allowed: u64, remedy: &'static str },
    #[error(
        "the heap has more blocks or pointers than a scan can number. `memtrace explain --full` counts its blocks by size"
    )]
    Countless,
    #[error(transparent)]
    Unreadable(#[from] io::Error),
}

pub(super) type Result<T> = std::result::Result<T, ScanFailure>;
