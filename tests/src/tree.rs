//! What `memtrace explain --format json` answers.

use std::process::Command;

use serde::Deserialize;
use serde_json::Value;

use crate::{memtrace, stdout_of};

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Tree {
    pub kind: String,
    pub name: String,
    pub pid: Option<u32>,
    pub bytes: u64,
    pub size_bytes: u64,
    pub swapped_bytes: u64,
    pub huge_bytes: u64,
    pub returnable_bytes: u64,
    pub traced_bytes: Option<u64>,
    pub change_bytes: Option<i64>,
    pub count: u64,
    pub limit_bytes: Option<u64>,
    pub working_set_bytes: Option<u64>,
    pub arenas: Vec<Value>,
    pub sizes: Vec<Value>,
    pub pools: Vec<Value>,
    pub subject: Value,
    pub findings: Vec<Value>,
    pub notices: Vec<String>,
    pub parts: Vec<Tree>,
}

impl Tree {
    /// Runs a `memtrace explain`, and checks that the parts add up.
    pub fn from(command: &mut Command) -> Self {
        Self::parse(&stdout_of(command.args(["--format", "json"])))
    }

    pub fn parse(json: &str) -> Self {
        let tree: Self = serde_json::from_str(json).unwrap();
        for part in tree.all().into_iter().filter(|part| !part.parts.is_empty()) {
            assert_eq!(part.bytes, part.parts.iter().map(|it| it.bytes).sum::<u64>(), "{part:#?}");
        }
        tree
    }

    /// Looks at a process, with no daemon.
    pub fn of_pid(pid: &str) -> Self {
        Self::from(&mut memtrace(&["explain", "--pid", pid]))
    }

    pub fn all(&self) -> Vec<&Self> {
        std::iter::once(self).chain(self.parts.iter().flat_map(Self::all)).collect()
    }

    /// The largest part of this kind.
    #[track_caller]
    pub fn part(&self, kind: &str) -> &Self {
        let of_kind = self.all().into_iter().rev().filter(|part| part.kind == kind);
        of_kind.max_by_key(|part| part.bytes).unwrap_or_else(|| panic!("no {kind} in {self:#?}"))
    }

    #[track_caller]
    pub fn named(&self, name: &str) -> &Self {
        let found = self.all().into_iter().find(|part| part.name == name);
        found.unwrap_or_else(|| panic!("no {name} in {self:#?}"))
    }

    /// The sum of the innermost parts of this kind.
    pub fn total(&self, kind: &str) -> u64 {
        let leaves = self.all().into_iter().filter(|it| it.kind == kind && it.parts.is_empty());
        leaves.map(|part| part.bytes).sum()
    }

    #[track_caller]
    pub fn finding(&self, cause: &str) -> &Value {
        let found = self.findings.iter().find(|finding| finding["cause"] == cause);
        found.unwrap_or_else(|| panic!("no finding of {cause} in {self:#?}"))
    }

    #[track_caller]
    pub fn assert_explained(&self) {
        assert!(self.total("unexplained") < self.bytes / 50, "{self:#?}");
    }
}

/// Asserts that `found` is within this share of `expected`.
#[track_caller]
pub fn assert_near(found: u64, expected: u64, share: f64) {
    let allowed = (expected as f64 * share) as u64;
    assert!(found.abs_diff(expected) <= allowed, "{found} is not within {allowed} of {expected}");
}
