//! The account with which a verdict opens: how much the memory grew, in which parts, and how much of
//! that the suspects and the findings explain.

use serde::Serialize;

use crate::survey::Kind;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Account {
    /// The change of all that the kernel cannot reclaim. The parts that count add up to this.
    pub bytes: i64,
    /// How much of that the suspects explain, and then how much the findings do.
    pub explained_bytes: u64,
    pub found_bytes: u64,
    pub seconds: u64,
    /// The largest growth comes first.
    pub parts: Vec<PartGrowth>,
    /// The change of the page cache, which never counts.
    pub cache_bytes: i64,
}

#[derive(Clone, Debug, Serialize)]
pub struct PartGrowth {
    pub kind: Kind,
    pub name: String,
    pub bytes: i64,
    pub explained_bytes: u64,
}

impl Account {
    /// Adds the change of one part, of which suspects explain up to `explained`.
    pub(super) fn add(&mut self, kind: Kind, name: &str, bytes: i64, explained: u64) {
        let growth = bytes.max(0) as u64;
        let explained_bytes = explained.min(growth);
        self.bytes = self.bytes.saturating_add(bytes);
        self.explained_bytes = self.explained_bytes.saturating_add(explained_bytes);
        match self.parts.iter_mut().find(|part| part.kind == kind && part.name == name) {
            Some(part) => {
                part.bytes = part.bytes.saturating_add(bytes);
                part.explained_bytes = part.explained_bytes.saturating_add(explained_bytes);
            }
            None => {
                self.parts.push(PartGrowth { kind, name: name.to_owned(), bytes, explained_bytes })
            }
        }
    }

    /// Closes the account, given the growth of the findings.
    pub(super) fn finish(&mut self, found: u64) {
        self.parts.retain(|part| part.bytes != 0);
        self.parts.sort_by_key(|part| std::cmp::Reverse(part.bytes));
        // Parts that have shrunk leave less to explain than the others have grown.
        let growth = self.bytes.max(0) as u64;
        self.explained_bytes = self.explained_bytes.min(growth);
        self.found_bytes = found.min(growth - self.explained_bytes);
    }
}
