//! Says which binaries gave no names, and what to do about it.

use std::collections::BTreeSet;

use super::binaries::{Found, Lack};
use super::evidence::Match;
use crate::dump::Module;

/// A dump from another machine may lack dozens of libraries, and one sentence names this many.
const MAX_LISTED: usize = 4;

/// The binaries of one process that are worth a notice, by cause. A report shows only its first few
/// notices, so each cause gets one.
#[derive(Default)]
pub(super) struct Unnamed {
    changed: BTreeSet<String>,
    unreadable: BTreeSet<String>,
    missing: BTreeSet<String>,
    newer: BTreeSet<String>,
}

impl Unnamed {
    pub(super) fn note(&mut self, module: &Module, outcome: &Result<Found, Lack>) {
        match outcome {
            Ok(Found { quality: Match::Same, .. }) => false,
            Ok(Found { quality: Match::FitsButNewer, path, .. }) => {
                self.newer.insert(path.display().to_string())
            }
            Err(Lack::Missing) if module.path.is_empty() => {
                self.missing.insert("a file whose path the dump does not give".to_owned())
            }
            Err(Lack::Missing) => self.missing.insert(module.path.clone()),
            Err(Lack::Unreadable { path, reason }) => {
                self.unreadable.insert(format!("{} ({reason})", path.display()))
            }
            Err(Lack::Changed { path, mismatch }) => {
                self.changed.insert(format!("{} ({mismatch})", path.display()))
            }
        };
    }

    pub(super) fn notices(self) -> Vec<String> {
        let remedy = "Put the binary that ran in a directory, and give that with --debug-dir";
        let unnamed = |cause: &str, files| {
            Some(format!(
                "frames have no names where the binary {cause}: {}. {remedy}",
                list(files)?
            ))
        };
        let newer = list(self.newer).map(|files| {
            format!("names come from a binary that is newer than the dump, but whose code fits it: {files}")
        });
        let notices = [
            unnamed("has changed since the dump", self.changed),
            unnamed("is not on this machine", self.missing),
            unnamed("cannot be read", self.unreadable),
            newer,
        ];
        notices.into_iter().flatten().collect()
    }
}

fn list(files: BTreeSet<String>) -> Option<String> {
    let more = files.len().checked_sub(MAX_LISTED).filter(|&more| more > 0);
    let more = more.map(|more| format!("and {more} more"));
    let listed: Vec<_> = files.into_iter().take(MAX_LISTED).chain(more).collect();
    (!listed.is_empty()).then(|| listed.join(", "))
}
