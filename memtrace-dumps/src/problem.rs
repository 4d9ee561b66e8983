//! Why a file cannot be read as a dump.

use std::io;

use memtrace_profile::units::bytes;

pub(crate) const WHAT_OPENS: &str = "-i opens a recording, a daemon's data directory, the heap \
    dumps of jemalloc and of gperftools, and pprof files";

/// Each message continues a sentence that begins with the file's name.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Problem {
    #[error("cannot be read: {0}. Check its path and its permissions")]
    Unreadable(io::Error),
    #[error(
        "is not a memtrace recording or a dump. {WHAT_OPENS}. If it is compressed or in an archive, unpack it first"
    )]
    Unknown,
    #[error("is empty, so it is not a memtrace recording or a dump. Copy it again")]
    Empty,
    #[error(
        "is cut short: {0}. The process may have died or filled its disk while it wrote the dump. \
         Copy the file again, or take another dump"
    )]
    CutShort(&'static str),
    #[error("is damaged: {0}. Copy it again, or take another dump")]
    Damaged(String),
    #[error("is too large: {what} more than {}. Take a dump with a longer sampling interval", bytes(*limit))]
    TooLarge { what: &'static str, limit: u64 },
    #[error(
        "was written while tcmalloc's sampling was off, and holds nothing. Run the program with \
         TCMALLOC_SAMPLE_PARAMETER=524288"
    )]
    SamplingOff,
    #[error("measures {0}, and memtrace reads only profiles of memory and of CPU time. Use pprof")]
    OtherMeasure(String),
    #[error(
        "has negative figures, so it is the difference of two profiles. Give those two to \
         `memtrace diff -i NEW --base OLD`"
    )]
    Difference,
}
