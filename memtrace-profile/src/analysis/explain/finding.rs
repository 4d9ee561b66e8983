//! A finding: something about one part of a survey that a reader should know, with a remedy.

use serde::Serialize;

use crate::survey::Kind;
use crate::units::bytes;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    /// The kind of the part that it is about.
    pub kind: Kind,
    pub cause: Cause,
    /// The name of that part, or of the file or the process that it comes down to.
    pub name: String,
    /// The process or the cgroup that it is in.
    pub owner: String,
    pub pid: Option<u32>,
    /// In `explain` the size of the part, and in `leaks` its growth.
    pub bytes: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bytes_per_second: Option<f64>,
    /// What the remedy is expected to give back.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub returnable_bytes: Option<u64>,
    /// The number of threads, arenas or processes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub count: Option<u64>,
    pub text: String,
    pub remedy: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// Free memory is spread over many arenas.
    Arenas,
    /// Free memory lies in small holes between blocks that are in use.
    Holes,
    /// Free memory is left from a time when more was in use.
    PastPeak,
    /// The program, or its runtime, holds the memory.
    Held,
    SharedFile,
    /// The kernel can reclaim the memory.
    Cache,
    Workers,
    Threads,
    Kernel,
    Swap,
    Unknown,
}

impl Finding {
    /// How fast it grows, in bytes a second. This is 0 for a finding of `explain`.
    pub(crate) fn speed(&self) -> f64 {
        self.bytes_per_second.unwrap_or(0.0)
    }

    /// Says that `count` processes of one name have such a part, and that those are `all` bytes together.
    pub(super) fn add_the_like(&mut self, count: usize, all: u64) {
        self.text +=
            &format!(" In all {count} processes of that name, it comes to {}.", bytes(all));
        self.bytes = all;
    }
}
